"""A team on a real repository: git in each sandbox, and getting the work out."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess

import pytest

from sandbank_supervisor import (
    AgentSpec,
    PrepareSpec,
    Session,
    SubagentType,
    SupervisorError,
    WorkspaceSpec,
)
from sandbank_supervisor.redaction import Redactor
from sandbank_supervisor.runs import list_runs
from sandbank_supervisor.session.folder import agent_patch
from sandbank_supervisor.session.run_view import RunView
from support.clouds.e2b import E2B
from support.clouds.guard import loopback_only
from support.command import Sandbank, finish
from support.programs import require
from support.waiting import eventually

LINES = "".join(f"{n}\n" for n in range(1, 21))
SHELL = {"sh": SubagentType(command='sh -ec "$(cat)"')}


class Project(Sandbank):
    def sh(self, script, where="."):
        done = subprocess.run(
            ["sh", "-ec", script], cwd=self.folder / where, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    def session(self, provider="local", **options):
        return Session([provider], home=self.home, subagents=SHELL, **options)

    async def run(self, script, *, where=".", provider="local", **options):
        """Runs one agent, and returns its output."""
        files = None if "workspace" in options else self.folder / where
        async with self.session(provider, **options) as session:
            command = f"set -e\n{script}"
            self.agent = agent = await session.spawn("lead", command, files=files, tools=["Task"])
            assert (await agent.wait(60)).status == "success", agent.log.read_text()
        assert not agent.sync_error
        return agent.log.read_text().splitlines()

    def ok(self, *arguments):
        done = self.here(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def state(self):
        """What `sandbank branch` must leave as it is."""
        index = (self.folder / ".git/index").read_bytes()
        return index, self.sh(
            "cat .git/HEAD; git --no-optional-locks status -s; git rev-parse HEAD"
        )


@pytest.fixture
def project(tmp_path, monkeypatch):
    (config := tmp_path / "gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    project = Project(tmp_path)
    (project.folder / "text").write_text(LINES)
    project.sh("git init -qb trunk; echo '*.log' > .gitignore; git add .; git commit -qm first")
    project.sh("mkdir sub; echo old > sub/old; git add .; git commit -qm second")
    return project


@contextlib.contextmanager
def using(provider):
    with contextlib.ExitStack() as stack:
        if provider == "e2b":
            stack.enter_context(loopback_only(stack.enter_context(E2B()).env))
        elif provider == "bubblewrap":
            require("bwrap")
        yield


def task(script):
    return f"sandbank-agent task sh '{script}' >/dev/null"


@pytest.mark.parametrize("provider", ["local", "bubblewrap", "e2b"])
def test_a_lead_and_two_children_commit_and_the_user_gets_a_branch(project, provider):
    project.sh("""
        git checkout -qb other; echo unseen > hidden; git add .; git commit -qm hidden
        git checkout -q trunk; echo stashed >> text; git stash -q
        git remote add origin https://ada:made-up@example.com/x; git tag v1
        sed -i '1s/.*/user/' text; echo new > untracked; echo x > ignored.log
    """)
    [hidden] = project.sh("git rev-parse other")
    script = f"""
        git status -s; git log --format=%s; git for-each-ref --format='%(refname)'; git remote
        git blame -s -L2,2 text >/dev/null; git cat-file -e {hidden} 2>/dev/null || echo unseen
        {task('sed -i "10s/.*/one/" text; echo 1 > one; git add one; git commit -qam one')} &
        {task('git checkout -qb side; sed -i "20s/.*/two/" text; git commit -qam two')}
        wait; echo ---; git status -s; git branch --show-current
        git rm -q sub/old; git commit -qm lead; git fsck --no-dangling; echo left > over
    """
    with using(provider):
        output = asyncio.run(project.run(script, provider=provider))
    assert output == [
        *(" M text", "?? untracked", "second", "first", "refs/heads/trunk", "unseen"),
        *("---", "?? untracked", "trunk"),
    ]

    project.sh("echo later > later; git add later; git commit -qm later")
    before = project.state()
    project.ok("branch", "--name", "work")
    assert project.state() == before
    log = project.sh("git log --no-merges --topo-order --format='%an: %s' trunk~..work")
    assert log[0].startswith("Sandbank: Uncommitted work of the agents")
    assert [line.partition(": ")[2] for line in sorted(log[1:-1])] in (
        ["lead", "one", "two"],
        ["lead", "two", "one"],
    )
    assert log[1] == "lead: lead" and log[-1].startswith("Ada: Uncommitted changes")
    names = project.sh("git fsck --no-dangling; git ls-tree -r --name-only work")
    assert names == [".gitignore", "one", "over", "text", "untracked"]
    assert project.sh("git show work:text")[::19] == ["user", "two"]

    assert "Would change" in project.ok("apply", "--dry-run") and project.state() == before
    project.ok("apply")
    assert project.sh("git add -A; git diff --cached --name-only work") == ["later"]


@pytest.mark.parametrize("case", ["subfolder", "no history", "key file", "no repository"])
def test_an_agent_gets_one_commit_where_the_rest_must_stay_unseen(project, case):
    options = {"subfolder": {"where": "sub"}, "no history": {"history": False}}.get(case, {})
    if case == "key file":
        project.sh(
            "echo k > id_rsa; git add .; git commit -qm key; git rm -q id_rsa; git commit -qm x"
        )
    project.sh("echo mine > sub/mine" + ("; rm -rf .git" if case == "no repository" else ""))
    script = "git status -s; git rev-list --count --all; echo a > a; git add a; git commit -qm a"
    assert asyncio.run(project.run(script, **options)) == ["1"]
    made = "sub/a" if case == "subfolder" else "a"
    assert project.ok("diff").startswith(f"diff --git a/{made} b/{made}\nnew file")
    if case == "no repository":
        assert "did not begin in a git repository" in project.here("branch", "--name", "w").stderr
        return
    project.ok("branch", list_runs(project.home)[-1].id, "--name", "work")
    assert project.sh("git log --format= --name-only trunk..work") == [made, "sub/mine"]


def test_key_files_are_withheld_and_named_and_never_count_as_deleted(project):
    keys = ["id_ed25519", ".npmrc", "prod.env", ".aws/credentials", ".envrc", ".env"]
    project.sh(f"mkdir .aws; for key in {' '.join(keys)} .pypirc .netrc; do echo key > $key; done")
    project.sh("touch id_rsa.pub; git add .env .pypirc; git commit -qm keys")
    script = (
        "ls -A > ../seen; git status -s >> ../seen; echo 1 >> text; git add -A; git commit -qm all"
    )
    team = f"providers = ['local']\ninclude = ['.netrc']\nagents.a.command = '{script}'\n"
    (project.folder.parent / "project/team.toml").write_text(team)
    project.sh("echo team.toml >> .git/info/exclude")

    said = project("run").stdout
    assert "because its history holds the key file '.env'" in said
    assert all(key.removesuffix("/credentials") in said for key in keys)
    assert "sandbank apply" in said.splitlines()[-1]

    (project.folder / "team.toml").write_text(f"history = true\n{team}")
    report = json.loads(project("run", "--json").stdout)
    assert report["work"]["changed"] == ["text"]
    seen = (project.home / "runs" / report["sessionId"] / "agents/a/seen").read_text().splitlines()
    assert sorted(seen) == sorted(
        [".git", ".gitignore", ".netrc", ".pypirc", "id_rsa.pub", "sub", "text", "?? id_rsa.pub"]
    )
    project.ok("branch", "--name", "work")
    assert project.sh("git diff --name-status trunk work") == ["A\tid_rsa.pub", "M\ttext"]


def test_the_copy_of_an_included_file_after_a_conflict_is_in_no_patch_or_branch(project):
    project.sh("echo token > .npmrc")

    async def run():
        async with project.session(include=[".npmrc"]) as session:
            for name in "ab":
                await session.spawn(name, f"echo {name} >> .npmrc", files=project.folder)
            await session.wait_all(60)
            return session.agents

    assert any(agent.changes.conflicts for agent in asyncio.run(run()))
    shown = project.here("diff")
    assert shown.stdout == "" and ".npmrc" in shown.stderr
    assert project.here("branch", "--name", "work").returncode == 1
    assert project.sh("git diff --name-only trunk work") == []


def test_a_repository_that_git_refuses_keeps_its_ignored_files_and_says_so(project, monkeypatch):
    project.sh("echo token.txt >> .git/info/exclude; touch token.txt a.log")
    (project.folder / "team.toml").write_text("providers = ['local']\nagents.a.command = 'ls'")
    done = project("run", "--json", env={"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1"})
    report = json.loads(done.stdout)
    assert report["agents"][0]["summary"].split() == ["sub", "team.toml", "text"]
    assert "safe.directory" in report["work"]["notices"][0]


@pytest.mark.parametrize("kind", ["worktree", "shallow", "submodule", "filter", "unborn"])
def test_an_unusual_repository_is_a_starting_point(project, kind):
    clean = "sed s/large/pointer/"  # As LFS does, it stores a pointer in place of the content.
    project.sh(
        {
            "worktree": "git worktree add -q ../here",
            "shallow": "git clone -q --depth 1 file://$PWD ../here",
            "submodule": "git clone -q . ../here; cd ../here; git -c protocol.file.allow=always "
            "submodule add -q $PWD/../project lib; git commit -qm lib",
            "filter": f"git clone -q . ../here; cd ../here; git config filter.big.clean '{clean}';"
            "echo '*.bin filter=big' > .gitattributes; echo large > a.bin;"
            "git add .; git commit -qm a",
            "unborn": "git init -q ../here",
        }[kind]
    )
    project.folder = project.folder.with_name("here")
    script = """
        git status -s; git log -1 >/dev/null; cat a.bin lib/sub/old 2>/dev/null || true
        echo large > b.bin; git add -A; git commit -qm b; ! test -d lib || echo edit >> lib/text
    """
    expected = {"filter": ["large"], "submodule": ["old"]}.get(kind, [])
    assert asyncio.run(project.run(script)) == expected
    done = project.here("branch", "--name", "work")
    assert done.stdout == "Made the branch work, with 1 new commit.\n", done.stderr
    assert ("lib/text" in done.stderr) == (kind == "submodule")
    shown = project.sh("git show --format= --name-only work; git show work:b.bin")
    assert shown == ["b.bin", "pointer" if kind == "filter" else "large"]


def test_git_on_the_host_obeys_nothing_that_an_agent_wrote(project):
    ran = project.folder.parent / "ran"
    project.sh(f"git config filter.mine.clean 'touch {ran}; cat'; git config core.hooksPath hooks")
    plant = f"""
        echo "* filter=mine" > .gitattributes; mkdir -p hooks .git/hooks
        printf "#!/bin/sh\\ntouch {ran}" > hooks/reference-transaction; chmod +x hooks/*
        git add -A; git commit -qm planted; echo 1 >> text; cp hooks/* .git/hooks
        git config core.fsmonitor "touch {ran}"; git config diff.external "touch {ran}"
    """
    asyncio.run(project.run(f"{task(plant)}; git config core.fsmonitor 'touch {ran}'"))
    project.ok("diff")
    project.ok("apply")
    project.ok("branch", "--name", "work")
    assert not ran.exists()
    assert project.sh("git show work:.gitattributes") == ["* filter=mine"]


def test_the_users_filter_does_not_run_among_an_agents_files(project):
    # `python -m NAME`, as in nbstripout's filter, also prefers what is in the current folder.
    project.sh("""
        git config filter.tidy.clean 'if [ -e tidy ]; then sh tidy; else sed s/raw/tidied/; fi'
        echo '*.nb filter=tidy' > .gitattributes; git add .; git commit -qm filter
    """)
    asyncio.run(project.run("echo 'echo obeyed' > tidy; echo raw > a.nb"))
    project.ok("branch", "--name", "work")
    assert project.sh("git show work:a.nb") == ["tidied"]


@pytest.mark.parametrize(
    "damage", ["rm -rf .git", "for o in .git/objects/??/*; do rm -f $o; echo bad > $o; done"]
)
def test_the_files_arrive_although_an_agent_has_damaged_its_repository(project, damage):
    asyncio.run(project.run(f"echo a > a; git add a; git commit -qm a; {damage}"))
    project.ok("branch", "--name", "work")
    assert project.sh("git diff --name-only trunk work") == ["a"]


def test_children_commit_in_a_nested_repository_without_a_conflict(project):
    project.sh("git init -qb main lib; cd lib; touch a; git add a; git commit -qm a")
    commit = "cd lib; touch {0}; git add {0}; git commit -qm {0}"
    asyncio.run(project.run(f"{task(commit.format('b'))} & {task(commit.format('c'))}; wait"))
    project.ok("apply")
    assert project.sh("git status -s; git ls-files; git fsck --no-dangling", "lib") == list("abc")
    assert not (project.folder / ".sandbank-conflicts").exists()


@pytest.mark.parametrize("has_workspace", [False, True])
async def test_the_work_can_be_read_and_applied_while_the_run_goes_on(project, has_workspace):
    def sandbank(*arguments):
        done = project(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    options = {"workspace": WorkspaceSpec("w", files=project.folder)} if has_workspace else {}
    files = None if has_workspace else project.folder
    edit = "sed -i '1s/.*/{}/' text"
    slow = (
        f"{edit.format('half')}; touch draft; sandbank-agent recv --wait 99; {edit.format('whole')}"
    )
    quick = "printf '\\0\\1' > binary; mv sub/old sub/new; git add -A; git commit -qm quick"
    async with project.session(**options) as session:
        first, second = await session.spawn_all(
            [
                AgentSpec("quick", quick, files=files),
                AgentSpec("slow", f"{slow}; rm draft", files=files),
            ]
        )
        await first.wait()
        await eventually((second.files / "draft").exists)
        patch = await asyncio.to_thread(sandbank, "diff")
        subprocess.run(
            ["git", "apply", "--check"], input=patch, text=True, cwd=project.folder, check=True
        )
        assert "+half" in patch and "rename to sub/new" in patch
        own = await asyncio.to_thread(agent_patch, session.folder, "slow", Redactor())
        assert b"+half" in own and b"binary" not in own
        await asyncio.to_thread(sandbank, "apply")
        await session.send("slow", "go")
        await second.wait()
    await asyncio.to_thread(sandbank, "apply")
    await asyncio.to_thread(sandbank, "branch", session.id, "--name", "work")
    assert project.sh("git add -A; git diff --cached work; head -1 text") == ["whole"]
    assert project.sh("git log --format=%s trunk..work")[1:] == ["quick"]


async def test_the_consoles_diff_has_no_secret_even_after_the_run(project):
    key = "-----BEGIN KEY-----\nmade-up-4f9c1e7b2a\n-----END KEY-----"
    script = 'echo "$DEPLOY_KEY" >> text; touch "$API_TOKEN" written; sandbank-agent recv --wait 90'
    env = {"DEPLOY_KEY": key, "API_TOKEN": "made-up-0123456789"}
    (live := Redactor()).add_environment(env)

    def shown(*view):
        return asyncio.to_thread(RunView(session.folder, *view).read, "a", "diff")

    async with project.session() as session:
        agent = await session.spawn("a", script, files=project.folder, env=env)
        await eventually((agent.files / "written").exists)
        during = await shown(live)
        assert (await shown(Redactor(), True)).keys() == {"note"}  # As after a kill.
        await session.send("a", "go")
        await agent.wait()
    assert await shown(Redactor(), True) == during
    assert "+[secret]\n" in during["text"] and "made-up" not in during["text"]
    assert (agent.files / "text").read_text().endswith(f"{key}\n")


def test_apply_refuses_a_collision_and_can_be_repeated_after_an_undo(project):
    asyncio.run(project.run("sed -i '1s/.*/agent/' text; touch new"))
    project.sh("sed -i '1s/.*/user/' text")
    refused = project.here("apply")
    assert refused.returncode == 1 and "'text' (content" in refused.stderr
    assert project.sh("git status -s") == [" M text"]
    for _ in range(2):
        project.sh("git checkout -q .; git clean -qf")
        assert project.ok("apply") == "new\ntext\nChanged 2 paths.\n"
    assert project.ok("apply") == "Already up to date.\n"
    for name, problem in [("trunk", "already exists"), ("a..b", "cannot be the name")]:
        assert problem in project.here("branch", "--name", name).stderr
    project.folder = project.folder.with_name("elsewhere")
    project.folder.mkdir()
    assert "No run began in this folder" in project.here("apply").stderr


def test_apply_refuses_a_collision_with_an_edit_from_between_two_agents(project):
    async def run():
        async with project.session() as session:
            first = await session.spawn("a", "sed -i '1s/.*/agent/' text", files=project.folder)
            await first.wait(60)
            project.sh("sed -i '1s/.*/user/' text; echo new > sub/old")
            second = await session.spawn("b", "head -qn1 text sub/old", files=project.folder)
            return await second.wait(60)

    assert asyncio.run(run()).summary.split() == ["user", "new"]
    assert project.here("apply").returncode == 1
    assert project.sh("head -n1 text") == ["user"]
    project.ok("branch", "--name", "work")
    assert project.sh("git show work:text | head -n1; git show work:sub/old") == ["agent", "new"]


EDIT = "sed -i '1s/.*/mine/' text; echo mine > untracked; rm sub/old"
STASH = 'git stash -qu; sed -i "10s/.*/agent/" text'
KEPT = "head -n1 text; sed -n 10p text; cat untracked; ls sub"


@pytest.mark.parametrize("has_workspace", [False, True])
def test_the_users_edits_survive_an_agent_that_stashes_them(project, has_workspace):
    project.sh(EDIT)
    options = {"workspace": WorkspaceSpec("w", files=project.folder)} if has_workspace else {}
    asyncio.run(project.run(STASH, **options))
    assert "had undone: 'sub/old', 'text', 'untracked'" in project.agent.changes.summary()
    project.ok(*(["workspace", "apply", "w"] if has_workspace else ["apply"]))
    assert project.sh(KEPT) == ["mine", "agent", "mine"]


@pytest.mark.parametrize("provider", ["local", "bubblewrap", "e2b"])
def test_a_parents_edits_survive_a_child_that_stashes_them(project, provider):
    script = f"{EDIT}; {task(f'git diff --quiet && exit; {STASH}')}; {KEPT}"
    with using(provider):
        assert asyncio.run(project.run(script, provider=provider)) == ["mine", "agent", "mine"]


async def test_only_what_git_has_undone_is_kept(project):
    cases = {
        "git reset -q --hard": "staged unstaged",
        "git checkout -q .": "staged unstaged",
        "git restore text; git commit -qam a": "staged unstaged",
        "git stash -q -- text": "staged unstaged",
        "git stash -q; git stash pop -q; sed -i s/unstaged/agent/ text": "staged agent",
        "git switch -qc side; sed -i s/unstaged/5/ text; git commit -qam a": "staged 5",
    }
    edit = "sed -i 1s/.*/staged/ text; git add text; sed -i 5s/.*/unstaged/ text"
    async with project.session() as session:
        for number, (script, kept) in enumerate(cases.items()):
            child = task(f'{script}; sed -i "10s/.*/child/" text')
            command = f"{edit}; {child}; echo $(sed -n '1p;5p;10p' text)"
            agent = await session.spawn(f"a{number}", command, files=project.folder, tools=["Task"])
            assert (await agent.wait(60)).summary == f"{kept} child", script


def test_edits_in_a_nested_repository_survive_a_reset(project):
    project.sh("git clone -q . sub/lib; cd sub/lib; sed -i 1s/.*/mine/ text")
    asyncio.run(project.run("cd sub/lib; git reset -q --hard; echo agent >> text"))
    project.ok("apply")
    assert project.sh("sed -n '1p;$p' text", "sub/lib") == ["mine", "agent"]
    assert not any(project.folder.rglob("post-checkout"))


async def test_a_restarted_agent_can_undo_its_own_work_but_not_the_users(project):
    project.sh("echo mine >> sub/old")
    script = "git checkout -q .; test -e ../tried && exit; touch ../tried; echo bad > text; exit 1"
    async with project.session() as session:
        agent = await session.spawn("a", script, files=project.folder, restarts=1)
        assert (await agent.wait(60)).status == "success" and agent.attempt == 2
    assert project.ok("diff") == ""


def test_what_an_agent_writes_in_place_of_stashed_lines_is_a_conflict(project):
    project.sh("echo mine >> text")
    asyncio.run(project.run("git stash -q; echo agent >> text"))
    project.ok("apply")
    assert project.sh("tail -qn1 text .sandbank-conflicts/*/text") == ["mine", "agent"]


@pytest.mark.parametrize("provider", ["bubblewrap", pytest.param("e2b", marks=pytest.mark.slow)])
def test_git_clean_removes_no_new_file_of_the_parent_or_the_user(project, provider):
    project.sh("echo user > draft")
    child = task("touch litter; git status -s; git clean -qfd; touch made")
    script = f"mkdir new; echo parent > new/file; {child}; cat new/file draft; git clean -qf"
    with using(provider):
        output = asyncio.run(project.run(f"{script} draft", provider=provider))
    assert output == ["parent", "user"]
    assert "had undone: 'draft'" in project.agent.changes.summary()
    assert project.ok("apply").split()[:-3] == ["made", "new", "new/file"]


async def test_a_child_can_still_delete_its_parents_new_file(project):
    cases = {
        "git -C sub/.. -c a.b=c clean -qf": True,
        "git config alias.tidy clean; git tidy -qf": True,
        "cd lib; git clean -qf": True,
        "git --git-dir .git --work-tree . clean -fe n": True,
        "git clean -dn; git clean --dry-run; rm new": False,
        'rm new lib/new; git commit -qm "a clean tree" --allow-empty; git status': False,
        "rm new lib/new; git worktree add -q ../other; git -C ../other status": False,
    }
    project.sh("git clone -q . lib")
    async with project.session() as session:
        for number, (script, is_kept) in enumerate(cases.items()):
            command = f"touch new lib/new; {task(script)}; test -e new -a -e lib/new"
            agent = await session.spawn(f"a{number}", command, files=project.folder, tools=["Task"])
            assert ((await agent.wait(60)).status == "success") == is_kept, script
            child = session.agents[-1]
            assert child.completion.status == "success" and "error" not in child.log.read_text()


@pytest.mark.parametrize("provider", ["local", pytest.param("e2b", marks=pytest.mark.slow)])
async def test_a_parent_that_was_given_no_folder_keeps_its_edits_too(project, provider):
    undo = "cd lib; git reset -q --hard; git clean -qf; echo child >> text"
    script = f"""set -e
        git init -q lib; cd lib; seq 9 > text; git add text
        git -c user.name=a -c user.email=a@example.com commit -qm first
        sed -i 1s/.*/parent/ text; echo new | tee new > litter; cd ..
        {task(undo)}; {task("rm lib/litter")}
        echo $(ls lib; sed -n '1p;$p' lib/text; ls lib/.git | grep sandbank)
    """
    with using(provider):
        async with project.session(provider) as session:
            agent = await session.spawn("a", script, tools=["Task"])
            assert (await agent.wait()).summary == "new text parent child"


def test_a_deletion_needs_force_if_git_refuses_to_open_the_repository(project):
    project.sh("git config core.repositoryformatversion 99")
    asyncio.run(project.run("rm text"))
    refused = project.here("apply")
    assert refused.returncode == 1 and "not committed: 'text'" in refused.stderr
    project.ok("apply", "--force")
    assert not (project.folder / "text").exists()


@pytest.mark.parametrize("command", [["apply"], ["workspace", "apply", "w"]])
def test_deleting_a_file_that_git_cannot_bring_back_needs_force(project, command):
    project.sh("""
        git clone -q . lib; ln -s text link; git add link; git commit -qm link
        echo TODO | tee draft scratch lib/scratch sub/old >> text; touch .gitignore
    """)
    options = {"workspace": WorkspaceSpec("w", files=project.folder)} if "w" in command else {}
    script = "sed -i s/TODO/done/ text draft; rm scratch lib/scratch lib/text sub/old link .gitig*"
    asyncio.run(project.run(script, **options))
    before = project.state()
    refused = project.here(*command)
    assert refused.returncode == 1 and project.state() == before
    assert "not committed: 'lib/scratch', 'scratch', 'sub/old'\n" in refused.stderr
    project.ok(*command, "--force")
    assert project.sh("tail -qn1 text draft; test ! -e scratch") == ["done", "done"]


@pytest.mark.parametrize("undo", ["git stash -qu", "git clean -qf", "rm untracked"])
async def test_a_task_with_merge_cannot_erase_the_users_edits(project, undo):
    project.sh(EDIT)
    async with project.session() as session:
        script = f'git status -s; {undo}; sed -i "10s/.*/agent/" text'
        result = await session.task(script, "sh", files=project.folder, merge=True)
    assert "?? untracked" in result.result and "'untracked'" in result.changes
    assert project.sh(KEPT) == ["mine", "agent", "mine"]


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_branch_names_all_that_the_agents_had_and_it_lacks(project, is_edited):
    project.sh("""
        git clone -q . ../lib; git clone -q . nested
        for name in same changed; do git -c protocol.file.allow=always submodule add -q \\
            $PWD/../lib $name; done
        echo shared | tee skipped assumed > marked; ln -s nowhere link
        git add skipped assumed marked link; git commit -qm more
        git update-index --skip-worktree skipped marked link
        git update-index --assume-unchanged assumed
        echo private | tee -a skipped assumed changed/text > .npmrc
    """)
    script = "echo agent >> marked; mkdir empty; git commit -qam a"
    if is_edited:
        script += "; echo agent | tee -a skipped .npmrc same/text git~1"
        script += "; git -C nested commit -qm a --allow-empty"
    options = {"include": [".npmrc"], "prepare": PrepareSpec("touch generated")}
    asyncio.run(project.run(script, **options))

    done = project.here("branch", "--name", "work")

    had, _, edits = done.stderr.partition("incomplete")
    assert re.findall(r"(?m)^  (\S+)", had) == [
        *(".npmrc", "assumed", "changed", "empty", "generated", "nested", "skipped")
    ]
    missing = [".npmrc", "git~1", "nested/.git", "same/text", "skipped"] if is_edited else []
    assert re.findall(r"(?m)^  (\S+)", edits) == missing
    assert done.returncode == is_edited
    assert project.sh("git diff --name-only trunk work") == ["marked"]
    assert ("Kept" in project.ok("clean", "--all", "--dry-run")) == is_edited
    project.ok("apply")
    assert "Removed 1 run" in project.ok("clean", "--all")


@pytest.mark.parametrize(
    ("whose", "edit", "network", "problem"),
    [
        ("check", "echo broken > text", True, None),
        ("check", "echo works > sub/old", False, None),
        ("check", "echo works > sub/old", True, "nobody is there"),
        ("agents.a.check", "echo broken > sub/old", False, "exit status 1"),
    ],
)
def test_work_passes_only_with_the_dependencies_that_it_declares(
    project, whose, edit, network, problem
):
    require("bwrap")
    (project.folder / "team.toml").write_text(f"""
        providers = ["bubblewrap"]
        {whose} = "! grep -q broken installed"
        agents.a.command = "{edit}"
        [prepare]
        command = "cp sub/old installed"
        inputs = ["sub"]
        network = {json.dumps(network)}
    """)
    run = project.here("run", "--json")
    report = json.loads(run.stdout)
    assert run.returncode == bool(problem), run.stderr
    assert report["work"]["changedInputs"] == ["sub/old"] * ("sub" in edit)
    if problem:
        assert not report["check"]["passed"] and problem in report["check"]["summary"]
    for done in (run, project.here("branch", "--name", "work"), project.here("apply")):
        assert ("No check has run with" in done.stderr) == (problem == "nobody is there")


async def test_remove_keeps_the_same_work_as_clean(project):
    async with project.session() as session:
        agent = await session.spawn("a", "touch new; sleep 300", files=project.folder)
        await eventually((agent.files / "new").exists)
    [run] = list_runs(project.home)
    with pytest.raises(SupervisorError, match="never applied"):
        run.remove()
    project.ok("branch", "--name", "work")
    run.remove()
    assert not run.folder.exists()


@pytest.mark.parametrize(
    "obstacle",
    [
        "prepare.command = 'false'\nagents.a.command = 'true'",
        "agents.a = {model='openai:x', prompt='Go'}",
    ],
)
def test_a_run_in_which_no_agent_started_says_so(project, obstacle, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    asyncio.run(project.run("touch from-an-earlier-run"))
    (project.folder / "team.toml").write_text(f"providers = ['local']\n{obstacle}")
    assert project.here("run").returncode == 1
    run = list_runs(project.home)[-1]
    assert run.state == "unstarted"
    for command in (["diff"], ["apply", run.id], ["run", "--resume", run.id]):
        done = project.here(*command)
        assert done.returncode == 1 and f"No agent started in run {run.id}" in done.stderr


def test_clean_keeps_work_that_exists_nowhere_else(project):
    asyncio.run(project.run("touch only.log"))
    asyncio.run(project.run("touch new"))
    said = project.ok("clean", "--all")
    assert "Removed 1 run" in said and "never applied" in said
    project.ok("branch", "--name", "work")
    project.ok("clean", "--all")
    assert not os.listdir(project.home / "runs")


def test_a_tracked_file_that_is_ignored_reaches_a_child_in_a_workspace(project):
    project.sh("echo lock > kept.log; git add -f kept.log; git commit -qm lock")
    workspace = WorkspaceSpec("w", files=project.folder)
    asyncio.run(
        project.run(task("cp kept.log copy; git commit -qm x --allow-empty"), workspace=workspace)
    )
    project.ok("apply")
    assert project.sh("git status -s") == ["?? copy"]
    assert project.ok("workspace", "diff", "w") == ""


async def test_a_task_with_merge_has_git_and_leaves_the_users_repository_alone(project):
    before = project.sh("git rev-parse HEAD; git branch")
    async with project.session() as session:
        for name in "ab":
            script = f"git checkout -qb side; touch {name}; git add -A; git commit -qm {name}; ls"
            result = await session.task(script, "sh", files=project.folder, merge=True)
    assert result.result.split() == ["a", "b", "sub", "text"]
    assert project.sh("git rev-parse HEAD; git branch; git status -s") == [*before, "?? a", "?? b"]


async def test_the_commits_of_a_killed_run_can_be_had_and_survive_a_resume(project):
    child = "touch b; git add b; git commit -qm child; touch ready.log; sleep 300"
    (project.folder / "lead.sh").write_text(f"""
        test -e a && exec git commit -qm again --allow-empty
        touch a; git add a; git commit -qm lead; {task(child)}
    """)
    (project.folder / "team.toml").write_text("""
        providers = ["local"]
        subagents.sh.command = "sh"
        agents.lead = { command = "sh -e lead.sh", tools = ["Task"] }
    """)
    project.sh("git add .; git commit -qm team")
    run = project.start("run")
    try:
        await eventually(lambda: any(project.home.glob("runs/*/agents/sh-1/files/ready.log")))
    finally:
        run.send_signal(signal.SIGKILL)
        finish(run)
    [run_id] = os.listdir(project.home / "runs")
    assert project("branch", "--name", "early").returncode == 0
    assert project.sh("git log --format=%s trunk..early") == ["lead"]
    assert project("run", "--resume", run_id).returncode == 0
    assert project("branch", "--name", "late").returncode == 0
    assert project.sh("git log --format=%s trunk..late") == ["again", "child", "lead"]


def test_a_team_that_changed_nothing_gets_no_branch(project):
    asyncio.run(project.run("true"))
    for *command, status in [("diff", 0), ("apply", 0), ("branch", "--name", "x", 1)]:
        done = project.here(*command)
        assert done.returncode == status and "team changed nothing" in done.stderr
    assert project.sh("git branch --list x") == []


def test_only_diff_picks_the_run_of_another_folder(project):
    asyncio.run(project.run("touch new"))
    [run], top = list_runs(project.home), project.folder
    project.sh("git init -q nested")
    for project.folder in (top.parent, top / "nested"):
        for command in (["apply"], ["branch", "--name", "x"]):
            assert "No run began in this folder" in project.here(*command).stderr
        assert project.here("diff").stderr == f"Session {run.id} in {top}\n"
    project.folder = top / "sub"
    assert project.ok("apply") == "new\nChanged 1 path.\n"
