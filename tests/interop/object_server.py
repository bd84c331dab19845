"""A real MinIO on loopback, behind a proxy that can delay requests, refuse them and cut connections."""

import asyncio
import contextlib
import os
import socket
import subprocess
import threading
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import boto3
import botocore.config

CACHE = Path(os.environ.get("SHARDSCOPE_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
             / "shardscope")
MINIO = CACHE / "conda-test/bin/minio"
KEY, SECRET = "dummy-access-key", "dummy-secret-of-the-tests"


def is_available(build):
    return MINIO.exists() and (build / "lib/shardscope-s3").exists()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def error(status, code, message="The proxy says so.", more=""):
    body = f"<?xml version='1.0'?><Error><Code>{code}</Code><Message>{message}</Message>{more}</Error>".encode()
    return b"HTTP/1.1 %d Error\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


@dataclass
class Request:
    method: str
    target: str
    head: str
    answered_bytes: int = 0


class Proxy:
    """`rule(request)` returns None, an answer of its own, "cut" to end the answer midway, or "lose" to drop it."""

    def __init__(self, upstream, tls=None):
        self.upstream, self.delay, self.rule, self.requests = upstream, 0, lambda request: None, []
        self.loop = asyncio.new_event_loop()
        self.server = self.loop.run_until_complete(
            asyncio.start_server(self.serve, "127.0.0.1", 0, backlog=1024, limit=1 << 20, ssl=tls))
        self.port = self.server.sockets[0].getsockname()[1]
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    @staticmethod
    def length_in(head):
        return int(head.lower().partition(b"\r\ncontent-length:")[2].partition(b"\r\n")[0] or 0)

    async def serve(self, reader, writer):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.upstream, limit=1 << 20)
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while await self.relay(reader, writer, from_server, to_server):
                pass
        writer.close()
        to_server.close()

    async def relay(self, reader, writer, from_server, to_server):
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(self.length_in(head))
        request = Request(*head.decode().split(" ")[:2], head.decode())
        self.requests.append(request)
        verdict = self.rule(request)
        await asyncio.sleep(self.delay)
        if isinstance(verdict, bytes):
            writer.write(verdict)
            return True
        to_server.writelines([head, body])
        answer = await from_server.readuntil(b"\r\n\r\n")
        if verdict == "lose":
            return False
        writer.write(answer)
        if b"transfer-encoding: chunked" in answer.lower():
            writer.write(await from_server.readuntil(b"0\r\n\r\n"))
        size = 0 if request.method == "HEAD" else self.length_in(answer)
        while request.answered_bytes < (wanted := size // 2 if verdict == "cut" else size):
            data = await from_server.read(wanted - request.answered_bytes)
            if not data:
                return False
            request.answered_bytes += len(data)
            writer.write(data)
            await writer.drain()
        return verdict != "cut" and b"connection: close" not in answer.lower()


class Server:
    """`client` is AWS's Python SDK, which reaches the server directly. `environment` leads through the proxy."""

    def __init__(self, folder):
        self.port = free_port()
        own = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off",
               "MINIO_CI_CD": "on", "HOME": str(folder)}
        self.process = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", MINIO, "server", "--quiet", "--address", f"127.0.0.1:{self.port}",
             folder / "data"], env=own | {"PATH": os.environ["PATH"]}, stdout=subprocess.DEVNULL)
        self.url = f"http://127.0.0.1:{self.port}"
        self.proxy = Proxy(self.port)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.proxy.port}", "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": "us-east-1",
            "AWS_CONFIG_FILE": str(folder / "none"), "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
            "AWS_ENDPOINT_URL_S3": "", "AWS_SESSION_TOKEN": "", "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
        self.client = self.client_at(self.url)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                direct.open(f"{self.url}/minio/health/cluster")
                return
            time.sleep(0.05)
        raise TimeoutError("MinIO did not start")

    @staticmethod
    def client_at(url, service="s3"):
        config = botocore.config.Config(proxies={}, signature_version="s3v4" if service == "s3" else None)
        return boto3.Session(KEY, SECRET, region_name="us-east-1").client(service, endpoint_url=url, config=config)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def keys(self, bucket, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def upload(self, folder, bucket, prefix):
        for file in (path for path in folder.rglob("*") if path.is_file()):
            self.client.upload_file(str(file), bucket, f"{prefix}/{file.relative_to(folder)}")

    def download(self, bucket, prefix, folder):
        for key in self.keys(bucket, prefix + "/"):
            file = folder / key.removeprefix(prefix + "/")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self.client.get_object(Bucket=bucket, Key=key)["Body"].read())
        return folder
