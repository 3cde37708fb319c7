import secrets
import subprocess
import tempfile

from tests.servers import environment, free_port, run_command, wait_until

SWEEP = [
    "sweep",
    "examples/chats.jsonl",
    "--model",
    "tests/measured/Qwen3-32B",
    "--gpu",
    "h100-sxm",
    "--num-workers",
    "2",
    "--sla-ttft-ms",
    "900",
    "--grid",
    "tensor-parallel-size=2,3,4",
    "router-mode=round_robin,kv_router",
]


def test_a_sweep_gives_the_same_rows_on_ray(tmp_path):
    port, log = free_port(), tmp_path / "log"
    # Ray's sockets need a shorter path than tmp_path.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, log.open("w") as output:
        command = (
            f"ray start --head --block --port {port} --num-cpus 2 --temp-dir {folder} --include-dashboard false "
            "--object-store-memory 100000000 --disable-usage-stats"
        )
        # The first keeps it on loopback.
        variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "PYTHONUNBUFFERED": "1"}
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        with subprocess.Popen(command.split(), env=environment(**variables), stdout=output, stderr=output) as head:
            try:
                wait_until(lambda: "Ray runtime started" in log.read_text() or head.poll(), timeout=90)
                assert head.poll() is None, log.read_text()
                on_ray = run_command(
                    *SWEEP, "--ray-address", f"127.0.0.1:{port}", "--output-dir", tmp_path / "ray", env=variables
                )
            finally:
                head.terminate()
    run_command(*SWEEP, "--output-dir", tmp_path / "local")
    assert on_ray.stdout.count("failed") == 2, on_ray.stderr
    assert (tmp_path / "ray" / "sweep.csv").read_text() == (tmp_path / "local" / "sweep.csv").read_text()
