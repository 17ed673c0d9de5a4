import importlib
import sys
from importlib.machinery import SourceFileLoader

import pytest

from hyper_parallel.base.imports import import_with_extra, when_imported


def test_actions_run_once_the_module_is_complete(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text("import json\nvalue = 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    when_imported("watched", lambda module: seen.append(("first", module.value)))
    when_imported("watched", lambda module: seen.append(("second", module.value)))
    when_imported("absent", seen.append)
    assert importlib.util.find_spec("watched").origin.endswith("watched.py") and not seen
    module = importlib.import_module("watched")
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader
    when_imported("watched", lambda module: seen.append(("late", module.value)))
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("absent")
    del sys.modules["watched"]
    assert seen == [("first", 3), ("second", 3), ("late", 3)]


def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch):
    (tmp_path / "needy.py").write_text("import absent\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=r"No module named 'absent'.*pip install .*\[hf\]"):
        import_with_extra("needy", "hf")
