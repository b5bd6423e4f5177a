import os


def python_path_with(folder):
    """Return the variable that makes a new Python search this folder, and then those of today's PYTHONPATH."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
