"""Two relay nodes on one Redis, and the ways to break them.

    clients -> front (takes turns) -> two nodes -> back -> Redis

A fault is a function of the cluster and a random generator. It returns once it has struck and
every process runs again.
"""

import signal
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from support.faults import FaultProxy
from support.redis import RedisProcess
from support.relay import RelayProcess
from support.wire import TOKENS

#: The checker needs the whole event log, and a reader that lags must not get sends refused.
ROOMY = {"SANDBANK_MAX_HISTORY_EVENTS": "10000000", "SANDBANK_MAX_INBOX_MESSAGES": "10000000"}
#: Longer than a node waits for Redis, so that it gives up on commands that run after all.
FREEZE_SECONDS = 2.5


@dataclass
class Cluster:
    front: FaultProxy
    nodes: list[RelayProcess]
    back: FaultProxy
    redis: RedisProcess


@contextmanager
def start_cluster(folder, *redis_options):
    with ExitStack() as stack:
        redis = stack.enter_context(RedisProcess(folder, *redis_options))
        back = stack.enter_context(FaultProxy(redis.url))
        store = back.url.replace("http", "redis")
        nodes = [
            stack.enter_context(RelayProcess(folder, store, **TOKENS, **ROOMY)) for _ in range(2)
        ]
        front = stack.enter_context(FaultProxy(*(node.url for node in nodes)))
        yield Cluster(front, nodes, back, redis)


def kill_a_node(cluster, random):
    _kill_and_start([random.choice(cluster.nodes)])


def kill_both_nodes(cluster, random):
    _kill_and_start(cluster.nodes)


def kill_redis(cluster, random):
    _kill_and_start([cluster.redis])


def freeze_a_node(cluster, random):
    """Its clients move on, and then it wakes up with their old requests."""
    with _frozen(random.choice(cluster.nodes)):
        time.sleep(0.1)
        cluster.front.cut()


def freeze_redis(cluster, random):
    with _frozen(cluster.redis):
        pass


def cut_the_clients_off(cluster, random):
    cluster.front.cut()


def cut_redis_off(cluster, random):
    cluster.back.cut()


def lose_an_answer_of_redis(cluster, random):
    _lose(cluster.back, b"*4\r\n:")  # how the reply to a commit begins


def lose_the_answer_to_a_send(cluster, random):
    _lose(cluster.front, b'"ok":true,"id"')


def lose_the_answer_to_a_swap(cluster, random):
    _lose(cluster.front, b'"ok":true,"version"')


def lose_a_delivery(cluster, random):
    _lose(cluster.front, b'"payload"')


FAULTS = [
    kill_a_node,
    kill_both_nodes,
    kill_redis,
    freeze_a_node,
    freeze_redis,
    cut_the_clients_off,
    cut_redis_off,
    lose_an_answer_of_redis,
    lose_the_answer_to_a_send,
    lose_the_answer_to_a_swap,
    lose_a_delivery,
]


def _kill_and_start(servers):
    for server in servers:
        server.kill()
    for server in servers:
        server.start()


@contextmanager
def _frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
        time.sleep(FREEZE_SECONDS)
    finally:
        server.process.send_signal(signal.SIGCONT)


def _lose(proxy, containing):
    struck = threading.Event()
    proxy.lose_answer(containing, struck.set)
    if not struck.wait(20):
        raise TimeoutError(f"No answer held {containing}: send more messages for each fault")
