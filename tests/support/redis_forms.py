"""Redis behind TLS, an ACL, a Unix socket, Sentinel and Cluster; and Valkey."""

import os
from contextlib import ExitStack

import pytest
import trustme

from support.servers import Redis, free_port, program
from support.waiting import wait_until

# What docs/stores.md says that a user needs.
ACL_RULES = ["+@read", "+@write", "+@scripting", "+@connection", "+time", "-@dangerous"]


def valkey(*options):
    # scripts/servers.sh has two places to look for it, and a machine may reach neither.
    try:
        program("valkey-server")
    except pytest.fail.Exception:
        pytest.skip("valkey-server cannot be had here")
    return Redis(*options, binary="valkey-server")


class Tls(Redis):
    def __init__(self):
        super().__init__()
        authority, port = trustme.CA(), free_port()
        self.ca, both = os.path.join(self.folder, "ca.pem"), os.path.join(self.folder, "server.pem")
        authority.cert_pem.write_to_path(self.ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
        self.options = "--tls-port", port, "--tls-cert-file", both, "--tls-key-file", both, "--tls-auth-clients", "no"
        self.url = f"rediss://127.0.0.1:{port}/1?ssl_ca_certs={self.ca}"


class Acl(Redis):
    def __init__(self):
        super().__init__("--user", "app", "on", ">p@ss", "~[tTm]*", *ACL_RULES)
        self.url = self.url.replace("//", "//app:p%40ss@")


class Unix(Redis):
    def __init__(self):
        super().__init__("--unixsocket", "redis.sock")
        self.url = f"unix://{self.folder}/redis.sock?db=2"


class Sentinel(Redis):
    def __init__(self, primary, patience):
        super().__init__()
        with open(os.path.join(self.folder, "sentinel.conf"), "w") as file:
            print(f"port {self.port}\nbind 127.0.0.1\nsentinel monitor main 127.0.0.1 {primary.port} 1", file=file)
            print(f"sentinel down-after-milliseconds main {patience}\nsentinel failover-timeout main 3000", file=file)

    def command(self):
        return [self.binary, "sentinel.conf", "--sentinel"]


def replicate(replica):
    wait_until(lambda: replica.call("INFO").get("master_link_status") == "up", 60)


class Group(ExitStack):
    """It fails over once a node has been silent for `patience` ms, which a busy machine must not bring about."""

    def __init__(self, patience=60_000):
        super().__init__()
        self.patience = patience


class Sentinels(Group):
    """A primary, its replica, and a sentinel. The URL names a dead sentinel first."""

    def __enter__(self):
        self.primary = self.enter_context(Redis("--repl-diskless-sync-delay", 0))
        self.replica = self.enter_context(Redis("--replicaof", "127.0.0.1", self.primary.port))
        replicate(self.replica)
        sentinel = self.enter_context(Sentinel(self.primary, self.patience))
        wait_until(lambda: sentinel.call("SENTINEL", "REPLICAS", "main"))
        self.url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/main/3"
        return self


class Cluster(Group):
    """Three primaries."""

    def __enter__(self):
        self.nodes = []
        for index in range(3):
            self.join().call("CLUSTER", "ADDSLOTS", *range(index * 16384 // 3, (index + 1) * 16384 // 3))
        wait_until(lambda: all(b"cluster_state:ok" in node.call("CLUSTER", "INFO") for node in self.nodes), 60)
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in self.nodes)
        return self

    def join(self):
        bus = free_port()
        options = "--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-node-timeout", self.patience
        node = self.enter_context(Redis(*options, "--repl-diskless-sync-delay", 0))
        for other in self.nodes:
            other.call("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
        self.nodes.append(node)
        return node

    def add_replica(self, namespace):
        """Give the node that holds the namespace a replica. Returns the two."""
        slot = self.nodes[0].call("CLUSTER", "KEYSLOT", namespace)
        primary, replica = self.nodes[next(i for i in range(3) if slot < (i + 1) * 16384 // 3)], self.join()
        name = primary.call("CLUSTER", "MYID")
        wait_until(lambda: name in replica.call("CLUSTER", "NODES"))
        replica.call("CLUSTER", "REPLICATE", name)
        replicate(replica)
        known = replica.call("CLUSTER", "MYID")
        wait_until(lambda: all(known in str(node.call("CLUSTER", "SLOTS")).encode() for node in self.nodes), 60)
        return primary, replica
