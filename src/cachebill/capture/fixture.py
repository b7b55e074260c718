"""The pytest plugin. Every run of pytest imports this module, so the rest of cachebill is imported only on use."""

import os
import subprocess
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from cachebill.api.check import Check

_LOG_PATH_VARIABLE = "CACHEBILL_TEST_LOG"
"""Set in a process that repeats a test, to the file that it records to."""
_NO_CALLS_MESSAGE = (
    "cachebill recorded no model call in this test. It wraps httpx, aiohttp and urllib3, so mock the server or the "
    "transport (a loopback server, MockTransport, respx), and not the SDK's own methods."
)
_NO_SHARED_PREFIX_MESSAGE = (
    "No two calls in this test share any part of their prompts. Either the prompt changes from its very start, or "
    "the test needs a second turn, a second user or prompt_cache.repeat_in_processes()."
)


class PromptCache:
    """The calls of one test, which are checked when the test has otherwise passed."""

    def __init__(self, test: pytest.Item, path: Path) -> None:
        self.path = path
        """The recording, with bodies. The test's own subprocesses can record to it."""
        self.show_text = False
        """Quote the prompt around each change."""
        self.variants = False
        """Allow a few stable forms of a prompt, as in an A/B test."""
        self._test, self._waivers, self._repeat_count, self._is_checked = test, list[str](), 0, False

    def waive(self, *causes: str) -> None:
        """Do not fail on these causes, each as CAUSE or CAUSE:JSON_PATH, in addition to those in pyproject.toml."""
        self._waivers += causes

    def repeat_in_processes(self, count: int = 2) -> None:
        """Run this test again in fresh interpreters, where sets have other orders, and check all the calls together."""
        self._repeat_count = count

    def check(self) -> Check:
        """Return the result so far, for a test that makes its own assertions. It replaces the final check."""
        from cachebill.api.check import check_log
        from cachebill.api.check_config import CheckConfig, load_project_config, parse_check_config
        from cachebill.logs.reading import read_logs
        from cachebill.rates.catalog import load_catalog

        self._is_checked = True
        if not self._get_file_size():
            pytest.fail(_NO_CALLS_MESSAGE, pytrace=False)
        while self._repeat_count > 0 and _LOG_PATH_VARIABLE not in os.environ:
            self._repeat_test(hash_seed=self._repeat_count)
            self._repeat_count -= 1
        # The project's limits are for real traffic, and not for a test's few calls.
        waivers = load_project_config(directory=self._test.path.parent).waivers
        waivers += parse_check_config(self._waivers).waivers
        config = CheckConfig({}, waivers, trust_usage=False, variants=self.variants)
        return check_log(read_logs(self.path, index=False), load_catalog(), config, show_text=self.show_text)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        """Run the check here, because a failure in teardown is reported as an error after a passed test."""
        try:
            outcome = yield
            self._enforce_check()
        finally:
            self._is_checked = True
        return outcome

    def _enforce_check(self) -> None:
        from cachebill.core.problems import CachebillError
        from cachebill.render.check import build_document
        from cachebill.render.document import render_text

        if self._is_checked or _LOG_PATH_VARIABLE in os.environ:
            return
        try:
            result = self.check()
        except CachebillError as error:
            raise pytest.fail.Exception(f"cachebill cannot check this test: {error}", pytrace=False) from None
        if not (result.passed and result.compared):
            pytest.fail(
                _NO_SHARED_PREFIX_MESSAGE if result.passed else render_text(build_document(result)), pytrace=False
            )

    def _repeat_test(self, hash_seed: int) -> None:
        config, initial_size = self._test.config, self._get_file_size()
        test = "::".join([str(self._test.path), *self._test.nodeid.split("::", 1)[1:]])
        config_options = ["--rootdir", str(config.rootpath), *(["-c", str(config.inipath)] if config.inipath else [])]
        # Without a --basetemp of its own, it would count as a new run and delete the directories of older runs.
        directory_options = [
            "--basetemp",
            str(self.path.parent / f"process-{hash_seed}"),
            "-o",
            f"cache_dir={self.path.parent}",
        ]
        process = subprocess.run(
            [sys.executable, "-m", "pytest", test, "-q", "-m", "", *config_options, *directory_options],
            cwd=config.invocation_params.dir,
            env=os.environ | {_LOG_PATH_VARIABLE: str(self.path), "PYTHONHASHSEED": str(hash_seed)},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if self._get_file_size() == initial_size:
            pytest.fail(
                f"Repeated in another process, this test made no call:\n{process.stdout}{process.stderr}", pytrace=False
            )

    def _get_file_size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0


@pytest.fixture
def prompt_cache(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[PromptCache]:
    """Record the test's model calls, and fail it if their prefix is not stable or a breakpoint is wrong."""
    from cachebill.capture.recorder import record

    path = Path(os.environ.get(_LOG_PATH_VARIABLE) or tmp_path_factory.mktemp("cachebill") / "calls.jsonl")
    recording = record(path, text=True).start()
    cache = PromptCache(request.node, path)
    request.config.pluginmanager.register(cache)
    yield cache
    request.config.pluginmanager.unregister(cache)
    recording.stop()
    if cache._get_file_size():
        cache._enforce_check()  # Not yet done only if the test body requested the fixture, after the hook ran.
