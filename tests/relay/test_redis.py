"""What a node asks of its Redis: the URL, rights, settings and format."""

import re
import sqlite3
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from urllib.parse import quote, urlsplit

import pytest
import redis

from sandbank_relay import EmbeddedRelay, Settings, StartupError
from sandbank_relay.store.redis import keys
from support.command import ROOT, Sandbank
from support.embedded import PURGE, suspended
from support.redis import PATIENT_MS, ClusterRedis, RedisProcess, SentinelProcess
from support.relay import RelayProcess, free_port, until
from support.tls import Authority
from support.wire import ADMIN, TOKENS, Caller, Team, payloads, reason

PASSWORD = "hunter2/?#@%é"
ACL = re.search(
    r"ACL SETUSER sandbank on >PASSWORD (.*)", (ROOT / "docs/reference/deploy.md").read_text()
)[1]


@pytest.fixture
def server(tmp_path):
    with RedisProcess(tmp_path) as server:
        yield server


@contextmanager
def node(url, **settings):
    with EmbeddedRelay(Settings(port=0, store=url, admin_token=ADMIN, **settings)) as relay:
        yield SimpleNamespace(port=urlsplit(relay.url).port, ws_url=relay.ws_url)


def complaint(url):
    with pytest.raises(StartupError) as caught, node(url):
        pass
    return str(caught.value)


def as_user(server, rules=ACL):
    server.client.execute_command("ACL SETUSER", "sandbank", "on", f">{PASSWORD}", *rules.split())
    return f"redis://sandbank:{quote(PASSWORD, safe='')}@127.0.0.1:{server.port}/3"


def converse(relay):
    team = Team(relay, "ann", "bob")
    with team.bob.waiting("message.recv", lease=60_000) as waiting:
        team.ann.send("bob", "hello", idempotencyKey="first")
        [message] = waiting.result()["messages"]
    team.bob("message.ack", ids=[message["id"]])
    assert message["payload"] == "hello"
    return team


def test_the_documented_user_works_in_its_database_and_its_password_stays_unsaid(server, tmp_path):
    with RelayProcess(tmp_path, as_user(server), patient=True, **TOKENS) as relay:
        team = converse(relay)
        server.client.script_flush()
        team.boss("session.close")
        assert list(server.client.info("keyspace")) == ["db3"]
        assert {entry["object"] for entry in server.client.acl_log()} <= {"client|setinfo"}
        server.kill()
        assert reason(team.admin, "session.agents") == "unavailable"
    log = relay.log.read_text()
    assert f"Storing in redis://127.0.0.1:{server.port}/3" in log and "Calls are refused" in log
    assert "hunter2" not in log
    assert log.count("WARNING") == log.count("has no replica connected") == 1


def test_the_documented_and_the_checked_rights_are_those_that_the_scripts_use():
    scripts = {f.stem: f.read_text() for f in ROOT.glob("relay/*/store/redis/lua/*.lua")}
    checked = set(re.findall(r"\{ '([A-Z]+)'", scripts.pop("forbidden")))
    used = set(re.findall(r"(?:redis\.call|in_chunks)\('([A-Z]+)'", "".join(scripts.values())))
    assert checked == used
    others = {"SELECT", "WAIT", "CLUSTER|SLOTS", "EVALSHA", "SCRIPT|LOAD", "PUBLISH", "SUBSCRIBE"}
    assert set(re.findall(r"\+(\S+)", ACL.upper())) == used | others


@pytest.mark.parametrize(
    ("rules", "advice"),
    [
        ("-xtrim -hdel", "Add +hdel +xtrim to its ACL"),
        ("-wait", "Add +wait to its ACL"),
        ("-info", "Add +info to its ACL"),
        ("-script", "gives the ACL"),
        ("resetkeys ~sandbank:index:*", "gives the ACL"),
    ],
)
def test_missing_rights_are_found_before_a_script_stops_halfway(server, rules, advice):
    assert advice in complaint(as_user(server, f"{ACL} {rules}"))


def test_a_wrong_password_is_named_and_not_shown(server, tmp_path):
    as_user(server)
    done = Sandbank(tmp_path)(
        *("serve", "--port", 0, "--store", f"redis://sandbank:hunter3@127.0.0.1:{server.port}")
    )
    assert done.returncode == 1
    assert "invalid username-password pair" in " ".join(done.stderr.split())
    assert "hunter3" not in done.stdout + done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("redis://:hunter2@", "must look like"),
        ("redis://me:hunter2", "must look like"),
        ("redis://me:hunter2/x@{here}", "Percent-encode"),
        ("redis://me:hunter2#x@{here}", "Percent-encode"),
        ("redis://me:[hunter2]@{here}", "Percent-encode"),
        ("redis://{here}?hunter2@{here}", "Percent-encode"),
        ("redis://:hunter2@{here}/first", "must look like"),
        ("redis://:hunter2@127.0.0.1:99999", "must look like"),
        ("redis://:hunter2@{here}?decode_responses=yes", "takes no options"),
        ("redis://:hunter2@{here}?ssl_ca_certs=ca.pem", "only with rediss://"),
        ("rediss://:hunter2@{here}?ssl_ca_certs=missing.pem", "Cannot read the file"),
        ("redis://:hunter2@{here},{here}", "name any one"),
        ("redis+sentinel://:hunter2@{here}", "must look like"),
        ("redis+sentinel://:hunter2@{here},/name", "must look like"),
        ("redis+sentinel://{here}/name?password=hunter2", "takes no options"),
        ("redis+sentinel://{here}/name?sentinel_password=hunter2", "no Sentinel names"),
        ("reddis://:hunter2@{here}", "redis://HOST"),
        ("REDIS://:hunter2@{here}", "Start Redis"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, advice):
    message = complaint(url.format(here=f"127.0.0.1:{free_port()}"))
    assert advice in message and "hunter2" not in message


def test_a_database_that_is_not_there_and_a_missing_password_are_named(server):
    assert "DB index is out of range" in complaint(f"redis://127.0.0.1:{server.port}/99")
    server.client.config_set("requirepass", "hunter2")
    assert "Authentication required" in complaint(server.url)


def test_tls_verifies_the_certificate_and_its_name(tmp_path):
    ca, port = Authority(tmp_path, names=["localhost"]), str(free_port())
    files = ["--tls-cert-file", ca.cert_file, "--tls-key-file", ca.key_file]
    with RedisProcess(tmp_path, "--tls-port", port, *files, "--tls-ca-cert-file", ca.ca_file):
        query = f"ssl_ca_certs={ca.ca_file}&ssl_certfile={ca.cert_file}&ssl_keyfile={ca.key_file}"
        with node(f"rediss://localhost:{port}/1?{query}") as relay:
            converse(relay)
        assert "ssl_ca_certs=FILE" in complaint(f"rediss://localhost:{port}")
        assert "mismatch" in complaint(f"rediss://127.0.0.1:{port}?{query}")


@pytest.mark.parametrize(
    ("setting", "value", "advice"),
    [("maxmemory-policy", "allkeys-lru", "noeviction"), ("appendonly", "no", "appendonly yes")],
)
def test_a_redis_that_can_lose_messages_is_warned_of(server, caplog, setting, value, advice):
    server.client.config_set(setting, value)
    with node(server.url, redis_replicas=0):
        [warning] = caplog.messages
    assert advice in warning


def test_a_newer_format_is_refused_and_left_alone(server):
    server.client.set(keys.INDEX[0], keys.FORMAT + 1)
    assert "newer Sandbank" in complaint(server.url)
    assert server.client.dbsize() == 1 and int(server.client.get(keys.INDEX[0])) == keys.FORMAT + 1


def test_a_full_redis_refuses_changes_and_keeps_what_it_confirmed(server):
    with node(server.url) as relay:
        team = Team(relay, "ann", "bob")
        team.ann("context.set", key="plan", value=1)
        team.ann.send("bob", "before")
        server.client.config_set("maxmemory", 1)
        assert reason(team.ann.send, "bob", "refused") == "unavailable"
        assert reason(team.bob.recv) == "unavailable"
        assert reason(team.boss, "session.unregister", name="bob") == "unavailable"
        assert team.bob("context.get", key="plan")["value"] == 1
        assert "Raise its maxmemory" in complaint(server.url)
        server.client.config_set("maxmemory", 0)
        team.ann.send("bob", "after")
        assert payloads(team.bob.recv()) == ["before", "after"]


def test_the_documented_user_works_in_a_cluster(tmp_path):
    with ClusterRedis(tmp_path, replicas=False, down_after_ms=PATIENT_MS) as cluster:
        for server in cluster.servers:
            url = as_user(server)
        assert "only database 0" in complaint(url)
        with node(url.removesuffix("/3")) as relay:
            converse(relay)
        for server in cluster.servers:
            assert {entry["object"] for entry in server.client.acl_log()} <= {"client|setinfo"}
        as_user(server, "-cluster")
        assert "Add +cluster|slots to its ACL" in complaint(url.removesuffix("/3"))


def test_a_failing_background_job_is_logged_and_makes_the_node_unhealthy(server, caplog):
    def health():
        with closing(Caller(relay).connection()) as connection:
            connection.request("GET", "/healthz")
            return connection.getresponse().status

    with node(server.url) as relay:
        server.client.zadd(keys.INDEX[2], {b"not UTF-8: \xff": 0})
        until(lambda: health() == 503)
        assert "background job" in caplog.text and "UnicodeDecodeError" in caplog.text
        server.client.delete(keys.INDEX[2])
        until(lambda: health() == 200)


def test_expired_sessions_give_their_space_to_new_ones(empty_store_url):
    def size():
        if empty_store_url.startswith("redis"):
            with redis.Redis.from_url(empty_store_url, protocol=2) as client:
                return sum(client.memory_usage(key, samples=0) or 0 for key in client.scan_iter())
        with closing(sqlite3.connect(empty_store_url.removeprefix("sqlite:///"))) as file:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            return file.execute(query).fetchone()[0]

    sizes = []
    with node(empty_store_url, session_ttl=1) as relay:
        for _ in range(2):
            with suspended(PURGE):
                team = Team(relay, "ann")
                team.boss.send("ann", "x" * 1_000_000)
                team.boss("context.set", key="k")  # which moves SQLite's journal to its tables
                sizes.append(size())
            until(lambda: not Caller(relay, None, ADMIN)("ops.sessions")["sessions"])
    assert 1_000_000 < sizes[1] < sizes[0] * 1.2


@pytest.mark.parametrize("kind", ["sentinel", "cluster"])
def test_tls_reaches_sentinels_and_clusters(tmp_path, kind):
    ca, port = Authority(tmp_path, names=["127.0.0.1"]), free_port()
    tls = [
        "--tls-cert-file",
        ca.cert_file,
        "--tls-key-file",
        ca.key_file,
        "--tls-auth-clients",
        "no",
    ]
    tls += ["--tls-ca-cert-file", ca.ca_file, "--tls-replication", "yes"]
    with ExitStack() as stack:
        if kind == "cluster":
            tls += ["--cluster-enabled", "yes", "--tls-cluster", "yes"]
            tls += ["--cluster-port", str(free_port())]
        server = stack.enter_context(RedisProcess(tmp_path, "--tls-port", str(port), *tls))
        if kind == "cluster":
            server("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
            until(lambda: b"cluster_state:ok" in server("CLUSTER", "INFO"))
            url = f"rediss://127.0.0.1:{port}"
        else:
            own_port = str(free_port())
            sentinel = SentinelProcess(tmp_path / "sentinel", "--tls-port", own_port, *tls)
            stack.enter_context(sentinel)("SENTINEL", "MONITOR", "name", "127.0.0.1", port, 1)
            url = f"rediss+sentinel://127.0.0.1:{own_port}/name"
        assert "ssl_ca_certs=FILE" in complaint(url)
        with node(f"{url}?ssl_ca_certs={ca.ca_file}") as relay:
            converse(relay)
