import pytest

from triton_vllm_gateway.cli import main


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--port 70000", "--port"),
        ("--max-wait nan", "--max-wait"),
        ("--alias name", "NAME=MODEL"),
        ("--alias a=b --alias a=c", "twice"),
        ("--https-key empty", "--https-cert"),
        ("--api-key-file missing", "missing"),
        ("--api-key-file empty", "empty holds no key"),
        ("--controller-address localhost:21001", "must be a URL"),
        ("--controller-address http://127.0.0.1:1 --host 0.0.0.0", "--worker-address"),
        ("--controller-address http://127.0.0.1:1 --api-key-file key", "--worker-address"),
        ("--conv-template key", "key: JSON is malformed"),
        ("--conv-template missing", "missing is n"),
    ],
)
def test_a_bad_flag_is_named(flags, complaint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "key").write_text("secret")
    with pytest.raises(SystemExit, match="2"):
        main(flags.split())
    assert complaint in capsys.readouterr().err.splitlines()[-1]


def test_an_empty_key_variable_does_not_leave_the_gateway_open(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_VLLM_API_KEYS", " , ")
    with pytest.raises(SystemExit):
        main([])
    assert "holds no key" in capsys.readouterr().err
