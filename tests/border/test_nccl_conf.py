from hetccl.border import nccl_conf


def test_the_environment_goes_before_the_users_file_and_that_before_the_systems(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(nccl_conf, "SYSTEM_FOLDER", tmp_path)
    monkeypatch.setattr(nccl_conf.os, "environ", {"HOME": str(tmp_path), "NCCL_IB_TC": "1"})
    (tmp_path / ".nccl.conf").write_bytes(b"\xef\xbb\xbfNCCL_IB_SL=2\r\n#NCCL_A=1\r\nNCCL_IB_TC=2")
    (tmp_path / "nccl.conf").write_text("NCCL_IB_SL=3\nwords\nNCCL_IB_HCA==mlx5_0\n")
    want = {"NCCL_IB_TC": "1", "NCCL_IB_SL": "2", "NCCL_IB_HCA": "=mlx5_0"}
    assert nccl_conf.variables() == want

    nccl_conf.os.environ["NCCL_CONF_FILE"] = str(tmp_path / "missing")
    assert nccl_conf.variables()["NCCL_IB_SL"] == "3"
