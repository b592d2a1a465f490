"""The package as users install it: from a wheel and from a git URL, run from outside the checkout."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests import tiny

PIP_OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture
def project():
    """A git repository of the working tree's packaged files."""
    folder = Path("project").resolve()
    shutil.copytree(tiny.ROOT / "hf_distill", folder / "hf_distill", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(tiny.ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=0"]
    for command in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Add the package"]):
        subprocess.run([*git, *command], check=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_runs_the_main_job(source, project, trained_teacher):
    requirement = f"git+{project.as_uri()}"
    if source == "wheel":
        tiny.python("-m", "pip", "wheel", *PIP_OFFLINE, "--wheel-dir", "dist", project)
        (requirement,) = Path("dist").glob("*.whl")
    site = Path("site").resolve()
    tiny.python("-m", "pip", "install", *PIP_OFFLINE, "--target", site, requirement)
    shutil.rmtree(project)

    def python(*words):
        return tiny.python(*words, env={"PYTHONPATH": str(site)}).stdout

    assert python("-c", "import hf_distill; print(hf_distill.__file__)").startswith(str(site))
    assert (site / "hf_distill/py.typed").exists()
    flags = ["--teacher", trained_teacher, "--data", tiny.write_csv("a.csv", tiny.reviews(80)), "--student_layers", "4"]
    assert "int8 student" in python(site / "bin/hf-distill", "run", *flags, "--output_dir", "run", "--threads", "1")
    assert '"good"' in python(site / "bin/hf-distill", "predict", "run/student", "the film was great")
