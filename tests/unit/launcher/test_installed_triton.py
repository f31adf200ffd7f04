"""What an installed Triton is given. The one here only records its arguments."""

import sys

from tests.launcher.launch import refusal
from triton_vllm_server.launcher.options import parse


def test_a_cloud_repository_is_passed_as_it_was_typed(tmp_path):
    for address in ("gs://bucket/a b", "as://me/box", "s3://https://store.invalid:9000/bucket/a"):
        assert parse([f"--model-repository={address}"]).model_repository == address
    for folder in ("bin", "backends/python", "lib/python{}.{}/site-packages/vllm"):
        (made := tmp_path / folder.format(*sys.version_info)).mkdir(parents=True)
    (made / "__init__.py").touch()
    (tmp_path / "pyvenv.cfg").write_text(f"home = {sys.base_prefix}/bin\n")
    (tmp_path / "bin/python").symlink_to(sys.executable)
    (tmp_path / "bin/tritonserver").write_text('#!/bin/sh\nprintf "%s\\n" "$@" > "$0.arguments"\n')
    (tmp_path / "bin/tritonserver").chmod(0o755)
    flags = [f"--runtime={tmp_path}", f"--model-repository={address}"]
    assert "Triton exited with status 0" in refusal(
        *flags, env={"PATH": tmp_path / "bin", "TRITON_VLLM_CACHE": tmp_path}
    )
    given = (tmp_path / "bin/tritonserver.arguments").read_text().splitlines()
    assert given[0] == f"--model-repository={address}"
