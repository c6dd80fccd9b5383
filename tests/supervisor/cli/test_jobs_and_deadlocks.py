import json


def test_jobs_that_failed_or_are_left_open_are_named_and_fail_the_run(sandbank, team):
    (sandbank.folder / "worker.py").write_text(
        "from sandbank_agent import Client\n"
        "with Client() as agent:\n"
        "    jobs = agent.jobs()\n"
        "    for ending in 'finish', 'fail':\n"
        "        job = next(jobs)\n"
        "        getattr(job, ending)(job.payload)\n"
    )
    team("""
        agents.worker.command = "python3 worker.py"
        jobs = [
            { title = "ship", after = ["test"] },
            { title = "build", payload = 7 },
            { title = "test", payload = "[red]\\u009b", after = ["build"] },
            { title = "docs" },
            { title = "site", after = ["docs"] },
        ]
    """)
    run = sandbank("run", "--json")
    output = json.loads(run.stdout)
    assert (run.returncode, output["agents"][0]["status"]) == (1, "success")
    assert output["jobs"][0]["result"] == 7
    assert (
        "5 jobs: 1 succeeded, 1 failed, 2 left open, 1 cancelled\n"
        '    test: failed at attempt 1: "[red]\\x9b"\n'
        "    docs: left open after 0 attempts\n"
        "    site: left open, waiting for another job\n"
        "    ship: cancelled, because a job that it depends on did not succeed\n"
    ) in run.stderr


def test_a_deadlock_fails_the_run_if_the_team_file_says_so(sandbank, team):
    team("""
        on_deadlock = "fail"
        agents.a.command = "sandbank-agent ask b plan"
        agents.b.command = "sandbank-agent ask a budget"
    """)
    run = sandbank("run")
    assert run.returncode == 1
    assert "'a' waits for 'b' to answer 'plan'; 'b' waits for 'a' to answer 'budget'" in run.stderr
