"""Four real coding agents, run through `launch`. They have only loopback, and no telemetry."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support import resources
from tests.support.running import COMMAND, config_of

pytestmark = [pytest.mark.clients, pytest.mark.timeout(400)]
TOOLS = Path(__file__).parents[2] / ".tools"
MCP = [sys.executable, str(Path(__file__).with_name("mcp_weather.py"))]
CONTEXT = 131072
ANSWERED = "The tool has answered."
MOST_TRIES = 6  # Codex sends a request that was cut five more times.
OFFLINE = {
    "PATH": f"{TOOLS}/agents/node_modules/.bin:{TOOLS}/node/bin:/usr/bin:/bin",
    **dict.fromkeys(
        [
            "DO_NOT_TRACK",
            "DISABLE_TELEMETRY",
            "DISABLE_AUTOUPDATER",
            "OPENCODE_DISABLE_MODELS_FETCH",
            "OPENCODE_DISABLE_DEFAULT_PLUGINS",
            "OPENCODE_DISABLE_AUTOUPDATE",
        ],
        "1",
    ),
    "ENABLE_TOOL_SEARCH": "false",  # The scripted model cannot search for a tool and then call it.
}
QWEN_SETTINGS = {
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False},
    "memory": {"enableManagedAutoMemory": False},
}


class Session:
    def __init__(self, start, folder, agent, call, rescue=True):
        self.agent, self.folder, self.calls = agent, folder, folder / "calls"
        model = {"model": resources.model_for_agents(*call), "context": CONTEXT, "args": "-tb 2"}
        model["rescue"] = rescue
        fast = {"mode": "instruct", "priority": "high", "max_tokens": 512}
        config = config_of(models={"qwen": model}, aliases={"fast": fast}, api_keys=["sesame"])
        self._start = lambda: start(config, key="sesame").ready()
        self.gateway = self._start()
        (folder / "home/.qwen").mkdir(parents=True)
        (folder / "home/.qwen/settings.json").write_text(json.dumps(QWEN_SETTINGS))

    def restart(self):
        assert self.gateway.stop() == 0
        self.gateway = self._start()

    def run(self, *words, project="one", may_fail=False, **variables):
        (self.folder / project).mkdir(exist_ok=True)
        options = ["--url", self.gateway.url, "--api-key", "sesame"]
        result = subprocess.run(
            [*COMMAND, "launch", self.agent, *options, "--", *words],
            env=OFFLINE | {"HOME": str(self.folder / "home"), **variables},
            cwd=self.folder / project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert may_fail or not result.returncode, result.stdout + result.stderr[-2000:]
        return result.stdout

    def requests(self):
        """Of the main model, oldest first."""
        rows = self.gateway.http.get("/admin/requests").json()["requests"]
        assert {row["status"] for row in rows} == {200}, rows
        return [row for row in reversed(rows) if row["name"] == "qwen:coding"]


def read(row):
    return row["tokens"]["prompt"] - row["tokens"]["cached"]


def claude(session):
    server = {"command": MCP[0], "args": [MCP[1], str(session.calls)]}
    common = ["--mcp-config", json.dumps({"mcpServers": {"weather": server}})]
    common += ["--permission-mode", "default", "--allowedTools", "mcp__weather", "-p"]
    return common, [*common, "-c"], lambda: session.run(*common, "-c", "/compact")


def codex(session):
    settings = {
        "analytics.enabled": False,
        "feedback.enabled": False,
        "check_for_update_on_startup": False,
        "mcp_servers.weather.command": MCP[0],
        "mcp_servers.weather.args": [MCP[1], str(session.calls)],
    }
    common = [word for k, v in settings.items() for word in ("-c", f"{k}={json.dumps(v)}")]
    first = [*common, "exec", "--skip-git-repo-check"]
    again = [*first, "resume", "--last"]
    full = ["-c", "model_auto_compact_token_limit=15000"]
    return first, again, lambda: session.run(*full, *again, "[hello]")


def opencode(session):
    def compact():
        # Full at the last turn's size, and no longer once the history is a summary.
        full = session.requests()[-1]["tokens"]["prompt"]
        limit = {"limit": {"context": CONTEXT, "input": CONTEXT, "output": 32000}}
        settings = {
            "compaction": {"reserved": CONTEXT - full, "tail_turns": 0},
            "provider": {"llama-gateway": {"models": {"qwen:coding": limit}}},
        }
        (file := session.folder / "full.json").write_text(json.dumps(settings))
        session.run("run", "-c", "[hello]", OPENCODE_CONFIG=str(file))

    return ["run"], ["run", "-c"], compact


def qwen(session):
    return ["-p"], ["-c", "-p"], lambda: session.run("-c", "-p", "/compress")


CALLS = {
    claude: ("mcp__weather__get_weather", "city", "Paris"),
    codex: ("get_weather", "city", "Paris"),
    opencode: ("glob", "pattern", "*.xyz"),
    qwen: ("glob", "pattern", "*.xyz"),
}


@pytest.mark.parametrize("agent", CALLS)
def test_agent_finishes_its_task_after_a_slip_and_gives_up_on_an_endless_loop(
    start, tmp_path, agent
):
    session = Session(start, tmp_path, agent.__name__, CALLS[agent])
    first = agent(session)[0]
    for cue, rescue in (("[dies-calling]", "dead-turn"), ("[ponders-calling]", "thought-loop")):
        before = len(session.requests())
        assert ANSWERED in session.run(*first, f"Look it up. {cue}")
        assert [row["rescues"] for row in session.requests()[before:]] == [[rescue], []]
    for cue in ("[loop]", "[argument-loop]"):
        before = len(session.requests())
        session.run(*first, f"Write it. {cue}", may_fail=True)
        cut = [row for row in session.requests()[before:] if row["rescues"] == ["answer-loop"]]
        assert 1 <= len(cut) <= MOST_TRIES
    assert not session.calls.exists() or "over and over" not in session.calls.read_text()


@pytest.mark.parametrize(
    ("agent", "own_part"), [(claude, 12000), (codex, 500), (opencode, 2000), (qwen, 2000)]
)
def test_session_reads_nothing_twice(start, tmp_path, agent, own_part):
    """`own_part` bounds the tokens of a first prompt that follow the folder's name."""
    session = Session(start, tmp_path, agent.__name__, CALLS[agent])
    first, again, compact = agent(session)
    session.run(*first, "[hello]")
    assert ANSWERED in session.run(*again, "Look it up. [tool]")
    session.restart()
    session.run(*again, "Thanks. [hello]")
    turns = session.requests()
    compact()
    compaction = session.requests()[len(turns) :]
    for project in ("two", "three"):
        session.run(*first, "[hello]", project=project)
    *_, second, third = rows = session.requests()
    for row in rows:
        print(row["tokens"]["prompt"], read(row), row["cache_reason"], row["cache_detail"])

    assert len(turns) == 4 and compaction
    if agent in (claude, codex):
        assert json.loads(session.calls.read_text()) == {"city": "Paris"}
        turns.append(compaction[0])  # The other two compact under another system prompt.
    for earlier, later in pairwise(turns):
        reread = earlier["tokens"]["prompt"] - later["tokens"]["cached"]
        # Claude Code rewrites its last message to compact, and Qwen Code its last turn to resume.
        rewrote = agent is qwen or (agent is claude and later is compaction[0])
        assert reread <= (1000 if rewrote else 500), later
    assert read(third) <= min(read(second), own_part), third


def test_launch_leaves_the_users_settings_alone(start, tmp_path):
    session = Session(start, tmp_path, "codex", ("get_weather", "city", "Paris"))
    (settings := tmp_path / "home/.codex/config.toml").parent.mkdir()
    settings.write_text(theirs := 'model = "theirs"\n[analytics]\nenabled = false\n')
    session.run(*codex(session)[0], "[hello]")
    assert len(session.requests()) == 1
    assert settings.read_text() == theirs
