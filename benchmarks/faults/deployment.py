"""Two relay nodes on Redis, and the ways to break them.

    clients -> front proxy -> two nodes -> Redis: a single server, under Sentinel, or a Cluster

A fault is a function of the deployment and a random generator. It returns once it has struck and
every process runs again.
"""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from sandbank_relay.store.redis import keys
from support.faults import FaultProxy
from support.redis import (
    FAILOVER_SECONDS,
    ClusterRedis,
    RedisProcess,
    SentinelRedis,
    frozen,
    is_primary,
)
from support.relay import RelayProcess, until
from support.wire import TOKENS

#: The checker needs the whole event log, and a reader that lags must not get sends refused.
ROOMY = {
    "SANDBANK_MAX_HISTORY_EVENTS": "100000000",
    "SANDBANK_MAX_HISTORY_BYTES": str(2**34),
    "SANDBANK_MAX_INBOX_MESSAGES": "10000000",
}
#: Longer than a node waits for Redis, so that it gives up on commands that run after all.
FREEZE_SECONDS = 2.5
#: How far a replica falls behind before its primary is killed.
LAG_SECONDS = 0.3
REDIS_KINDS = {"single": RedisProcess, "sentinel": SentinelRedis, "cluster": ClusterRedis}


@dataclass
class Deployment:
    front: FaultProxy
    nodes: list[RelayProcess]
    redis: RedisProcess | SentinelRedis | ClusterRedis
    back: FaultProxy | None  # before a single server; the others announce their own addresses
    session: str = ""  # the one under load
    send_one_more: Callable[[], None] | None = None  # returns once that message is confirmed

    @property
    def session_key(self):
        return keys.of_session(self.session)[0]

    def primary(self):
        """The Redis that has the session, once any earlier failover is over."""
        return self.redis if self.back else self.redis.pair(self.session_key)[0]


@contextmanager
def start_deployment(folder, kind="single", *redis_options, **relay_variables):
    with ExitStack() as stack:
        redis = stack.enter_context(REDIS_KINDS[kind](folder, *redis_options))
        back = stack.enter_context(FaultProxy(redis.url)) if kind == "single" else None
        store = back.url.replace("http", "redis") if back else redis.url
        variables = TOKENS | ROOMY | relay_variables
        nodes = [stack.enter_context(RelayProcess(folder, store, **variables)) for _ in range(2)]
        front = stack.enter_context(FaultProxy(*(node.url for node in nodes)))
        yield Deployment(front, nodes, redis, back)


def kill_a_node(deployment, random):
    _kill_and_start([random.choice(deployment.nodes)])


def kill_both_nodes(deployment, random):
    _kill_and_start(deployment.nodes)


def kill_redis(deployment, random):
    """With a replica, the restart races a failover."""
    _kill_and_start([deployment.primary()])


def freeze_a_node(deployment, random):
    """Its clients move on, and then it wakes up with their old requests."""
    with frozen(random.choice(deployment.nodes)):
        time.sleep(0.1)
        deployment.front.cut()
        time.sleep(FREEZE_SECONDS)


def freeze_redis(deployment, random):
    """With a replica, it may wake up during or after a failover, believing that it is primary."""
    with frozen(deployment.primary()):
        time.sleep(FREEZE_SECONDS)


def cut_the_clients_off(deployment, random):
    deployment.front.cut()


def cut_redis_off(deployment, random):
    deployment.primary()("CLIENT", "KILL", "TYPE", "normal")


def lose_an_answer_of_redis(deployment, random):
    _lose(deployment, deployment.back, b"*4\r\n:")  # how the reply to a commit begins


def lose_the_answer_to_a_send(deployment, random):
    _lose(deployment, deployment.front, b'"ok":true,"id"')


def lose_the_answer_to_a_swap(deployment, random):
    _lose(deployment, deployment.front, b'"ok":true,"version"')


def lose_a_delivery(deployment, random):
    _lose(deployment, deployment.front, b'"payload"')


def promote_a_lagging_replica(deployment, random):
    """The primary dies with writes that its replica never gets."""
    primary, replica = deployment.redis.pair(deployment.session_key)
    with replica.lagging():
        time.sleep(LAG_SECONDS)
        primary.kill()
    deployment.redis.await_promotion(replica)
    deployment.redis.restart_as_replica(primary, of=replica)


def fail_back_before_the_sync(deployment, random):
    """The primary dies, returns as a replica, and is promoted again with only its old data."""
    redis = deployment.redis
    first, second = redis.pair()
    second("CONFIG", "SET", "repl-diskless-sync", "yes", "repl-diskless-sync-delay", 600)
    first.kill()
    until(lambda: is_primary(second), FAILOVER_SECONDS)
    redis.restart_as_replica(first, of=second)
    time.sleep(FREEZE_SECONDS)
    # The Sentinels sometimes fail back by themselves, when they are slow to reach `second`.
    until(lambda: is_primary(first) or redis.try_to_switch_over(), FAILOVER_SECONDS)
    until(lambda: is_primary(first), FAILOVER_SECONDS)
    second("CONFIG", "SET", "repl-diskless-sync-delay", 0)


def force_a_failover(deployment, random):
    """The replica is promoted while the nodes can still write to the old primary."""
    deployment.primary()
    deployment.redis.switch_over(deployment.session_key)


def freeze_the_replica(deployment, random):
    _, replica = deployment.redis.pair(deployment.session_key)
    with frozen(replica):
        time.sleep(FREEZE_SECONDS)


def move_the_session(deployment, random):
    with deployment.redis.moving_slot(deployment.session_key):
        time.sleep(random.choice([0, 1]))


def move_the_index(deployment, random):
    with deployment.redis.moving_slot(keys.INDEX[0]):
        time.sleep(random.choice([0, 1]))


_ANYWHERE = [
    kill_a_node,
    kill_both_nodes,
    kill_redis,
    freeze_a_node,
    freeze_redis,
    cut_the_clients_off,
    cut_redis_off,
    lose_the_answer_to_a_send,
    lose_the_answer_to_a_swap,
    lose_a_delivery,
]
# A promotion is listed three times, so that a run has more of them.
_WITH_A_REPLICA = [*[promote_a_lagging_replica] * 3, force_a_failover, freeze_the_replica]
FAULTS = {
    "single": [*_ANYWHERE, lose_an_answer_of_redis],
    "sentinel": [*_WITH_A_REPLICA, fail_back_before_the_sync, *_ANYWHERE],
    "cluster": [*_WITH_A_REPLICA, move_the_session, move_the_index, *_ANYWHERE],
}


def _kill_and_start(servers):
    for server in servers:
        server.kill()
    for server in servers:
        server.start()


def _lose(deployment, proxy, containing):
    struck = threading.Event()
    proxy.lose_answer(containing, struck.set)
    for _ in range(20):
        if struck.wait(1):
            return
        deployment.send_one_more()  # The round's own messages may all have passed already.
    raise TimeoutError(f"No answer held {containing}")
