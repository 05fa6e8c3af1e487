import json
import os
import shutil

from helpers import free_port, lesion


def doctor(*arguments, **options):
    checks = json.loads(lesion("doctor", *arguments, "--json", **options).stdout)["checks"]
    return {check["name"]: check["detail"] for check in checks if not check["ok"]}


def test_a_healthy_set_up_has_no_faults(trained, prefect_server, dask_cluster):
    environment = os.environ | prefect_server.environment
    assert not doctor("-w", trained.workspace, "--scheduler", dask_cluster, env=environment)


def test_each_fault_is_found_with_its_remedy(trained, tmp_path, dask_cluster):
    shutil.rmtree(trained.images)
    (recipe := tmp_path / "recipe.toml").write_text(
        '[features.a]\nencoder = "absent.safetensors"\n[[systems]]\nclassifier = "logistic"'
    )
    away = {"PREFECT_API_URL": f"http://user:hidden@127.0.0.1:{free_port()}/api"}
    arguments = ["-w", trained.workspace, "--scheduler", dask_cluster, "--recipe", recipe]
    faults = doctor(*arguments, ok=False, env=os.environ | away)
    assert list(faults) == ["server", "cluster", "storage", "weights"]
    assert "unset PREFECT_API_URL" in faults["server"] and "hidden" not in faults["server"]
    assert "cannot see" in faults["cluster"] and "Mount it" in faults["storage"]
    assert "absent.safetensors does not exist" in faults["weights"]
