"""What Triton is shown of a repository that changes. Here the test plays Triton's part."""

import os
import shutil

import pytest

from tests.support.models import Model, scripted
from triton_vllm_server.config.load_faults import read_faults
from triton_vllm_server.config.repository import origin_of
from triton_vllm_server.launcher.live import repository
from triton_vllm_server.launcher.live.mirror import Mirror


class Followed:
    def __init__(self, folder):
        self.source, self._faults = folder / "source", folder / "faults"
        self._mirror = Mirror(folder / "mirror")
        scripted().write(self.source / "old")
        self.live = repository.LiveRepository(self.source, self._mirror, self._faults, lambda _: "")
        self.live.load_ended("old", "")

    def shown(self, looks=2):
        for _ in range(looks):
            self.live.follow()
        return {link.name: link.resolve() for link in self._mirror.repository.iterdir()}

    def faults(self):
        return read_faults(self._faults)


@pytest.fixture
def followed(tmp_path, monkeypatch):
    monkeypatch.setattr(repository, "LOOK_SECONDS", 0)
    return Followed(tmp_path)


def test_a_folder_is_shown_once_it_has_stopped_changing(followed):
    scripted().write(followed.source / "new")
    scripted().write(followed.source / ".hidden")
    for size in range(3):
        (followed.source / "new" / "1" / "weights").write_bytes(bytes(size))
        assert set(followed.shown(looks=1)) == {"old"}
    shown = followed.shown(looks=1)
    assert set(shown) == {"old", "new"}
    assert origin_of(shown["new"] / "1") == followed.source / "new" / "1"


@pytest.mark.parametrize(
    ("file", "reloads"),
    [
        ("1/model.json", False),
        ("1/multi_lora.json", False),
        ("1/tuned/adapter_model.safetensors", False),
        ("adapters/tuned/adapter_config.json", False),
        ("1/__pycache__/model.py", False),
        (".config.pbtxt.swp", False),
        ("config.pbtxt", True),
        ("1/helper.py", True),
        ("2/model.json", True),
    ],
)
def test_which_changes_reload_a_model_of_ours(followed, file, reloads):
    before, path = followed.shown(), followed.source / "old" / file
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("# changed")
    assert (followed.shown() != before) == reloads


def test_another_backends_model_is_shown_whole_without_copying_its_weights(followed):
    files = {"labels.txt": "cat", ".env": "A=1", "model.onnx": "0" * (2 << 20)}
    Model(None, None, None, 'backend: "onnxruntime"', files).write(followed.source / "other")
    version = followed.shown()["other"] / "1"
    assert {name: (version / name).read_text() for name in files} == files
    assert [(version / name).is_symlink() for name in files] == [False, False, True]


def test_large_labels_and_libraries_are_copied_since_triton_refuses_links(followed):
    files = dict.fromkeys(["classes.txt", "libtriton_own.so", "model.bin"], "0" * (2 << 20))
    config = 'backend: "own" output [{ name: "a" label_filename: "1/classes.txt" }]'
    Model(None, None, None, config, files).write(followed.source / "other")
    version = followed.shown()["other"] / "1"
    assert [(version / name).is_symlink() for name in files] == [False, False, True]


def test_a_failed_change_is_taken_back_until_the_files_change(followed, capsys):
    before = followed.shown()
    for attempt in ("first", "second"):
        (followed.source / "old" / "config.pbtxt").write_text(f"# {attempt}")
        assert followed.shown() != before
        followed.live.load_ended("old", "it is wrong")
        assert followed.shown(looks=5) == before and before["old"].exists()
    assert capsys.readouterr().err.count("old serves as before: it is wrong") == 1


def test_a_triton_that_ends_during_a_load_is_followed_by_one_without_it(followed):
    before = followed.shown()
    scripted().write(followed.source / "new")
    (followed.source / "old" / "config.pbtxt").write_text("# changed")
    assert len(followed.shown()) == 2
    followed.live.triton_ended()
    followed.live.load_ended("old", "")
    assert followed.shown() == before
    assert not followed.faults()["new"].is_outage


def test_a_model_that_has_served_is_tried_again_though_no_file_changes(followed, monkeypatch):
    followed.live.triton_ended()
    followed.live.load_ended("old", "the hub is down")
    assert followed.faults() == {"old": ("the hub is down", True)}
    monkeypatch.setattr(repository.time, "monotonic", lambda: 1e12)
    assert "old" in followed.shown()
    followed.live.load_ended("old", "")
    assert not followed.faults()


def test_odd_files_do_not_harm_the_launcher(followed):
    os.mkfifo(followed.source / "old" / "pipe")
    (followed.source / "old" / "link.py").symlink_to("nowhere")
    (followed.source / "old" / "config.pbtxt").write_text("a{" * 5000)
    assert {file.name for file in followed.shown()["old"].iterdir()} == {"1", "config.pbtxt"}


def test_a_repository_that_cannot_be_read_changes_nothing(followed, capsys):
    before = followed.shown()
    shutil.rmtree(followed.source)
    assert followed.shown(looks=4) == before
    assert capsys.readouterr().err.count("cannot be read") == 1
