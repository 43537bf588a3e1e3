"""beanstalkd, and moto's mock of SQS."""

import os
import socket
import sys

import boto3
import greenstalk

from support.servers import Server, program

# boto3 must find these, and so never look for real credentials.
AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


class Listener(Server):
    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Beanstalkd(Listener):
    def __init__(self, *options, binlog=True):
        self.binary = program("beanstalkd")
        super().__init__()
        self.options = [*map(str, options), *(["-b", self.folder] if binlog else [])]
        self.url = f"beanstalkd://127.0.0.1:{self.port}"

    def command(self):
        return [self.binary, "-l", "127.0.0.1", "-p", str(self.port), *self.options]

    def connect(self, tube):
        return greenstalk.Client(("127.0.0.1", self.port), encoding=None, use=tube, watch=tube)


class Moto(Listener):
    def __init__(self):
        super().__init__()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.url = f"sqs://?region=us-east-1&endpoint={self.endpoint}"
        self.popen_options = {"env": os.environ | AWS_ENVIRONMENT}

    def command(self):
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]

    def connect(self):
        return boto3.Session("dummy", "dummy").client("sqs", "us-east-1", endpoint_url=self.endpoint)

    def requests(self):
        return self.log().count("POST /")
