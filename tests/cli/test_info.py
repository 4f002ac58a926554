"""What `info` and `bench` say and do on a Mac."""

import torch

from torch_gguf.cli import bench, llama_bench, main


def test_info_names_the_chip_and_its_back_end(monkeypatch, capsys):
    monkeypatch.delenv("TORCH_GGUF_BACKEND", raising=False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M2")
    assert not main(["info"])
    assert "mps           metal on Apple M2" in capsys.readouterr().out


def test_the_peak_memory_of_mps_is_its_drivers(monkeypatch):
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 5 << 30)
    assert bench._peak_bytes(torch.device("mps")) == 5 << 30


def test_llama_cpp_gets_a_gpu_only_if_we_have_one(tmp_path):
    (program := tmp_path / "llama-bench").write_text(
        """#!/bin/sh
        case "$*" in *"-dev none"*) rate=1;; *) rate=9;; esac
        echo '[{"repack": 1, "flash_attn": true, "samples_ts": ['$rate']}]'"""
    )
    program.chmod(0o755)
    peers = (llama_bench.Peer(program, tmp_path / "model.gguf", 1, uses_gpu) for uses_gpu in (False, True))
    assert [peer.rate(llama_bench.Test(prompt=8)) for peer in peers] == [1, 9]
