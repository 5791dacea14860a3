"""Stored formats. A released version's files must open in every later one."""

import stat

import pytest

from llama_gateway.cache.store import SlotFolder
from llama_gateway.launch.learned import Learned
from llama_gateway.state import read_record, write_record

LEARNED_V1 = """{"version": 1, "extra_margin": 512, "n_cpu_moe": 38, "ubatch": 256,
"context": 65536, "mtp_off": true, "steps": ["A step."]}"""


def test_version_1_of_what_is_learned(tmp_path):
    (file := tmp_path / "a.json").write_text(LEARNED_V1)
    expected = Learned(
        extra_margin=512, n_cpu_moe=38, ubatch=256, context=65536, mtp_off=True, steps=("A step.",)
    )
    assert read_record(file, Learned) == expected


def test_version_1_of_the_warm_cache(tmp_path):
    (tmp_path / "warm-v1").mkdir()
    (tmp_path / "warm-v1/0a1b-3-2c3d-2000-352441c2.slot").write_bytes(b"abc")
    (file,) = SlotFolder(tmp_path).files("0a1b")
    assert (file.messages, file.conversation, file.tokens, file.is_intact()) == (
        3,
        "2c3d",
        2000,
        True,
    )


@pytest.mark.parametrize(
    "damage", [b"", b'{"version": 1, "ub', b"\xff\x00", b'{"ubatch": "x"}', b'{"ubatch": -5}']
)
def test_damaged_file_is_set_aside_with_a_warning(tmp_path, caplog, damage):
    (file := tmp_path / "a.json").write_bytes(damage)
    assert read_record(file, Learned) is None
    assert ((tmp_path / "a.damaged").read_bytes(), "set aside" in caplog.text) == (damage, True)


def test_written_whole_and_private_or_not_at_all(tmp_path, monkeypatch, caplog):
    write_record(file := tmp_path / "a.json", Learned(ubatch=256))
    assert stat.S_IMODE(file.stat().st_mode) == 0o600

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    write_record(file, Learned(ubatch=128))
    assert (read_record(file, Learned).ubatch, list(tmp_path.iterdir())) == (256, [file])
    assert "No space left" in caplog.text
