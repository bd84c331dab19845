"""Checkpoints behind a slow link to an object store, and on a file system with slow metadata."""

import os
import subprocess
import sys

import measure
from measure import ROOT, Job, Table
from suite_growth import write_model

sys.path.append(str(ROOT / "tests/interop"))
import object_server

DELAY_SECONDS = 0.03
ELEMENTS, TENSORS, RANKS = 200_000_000, 300, 64
REQUEST_BYTES = 8 << 20


def parallel_download(server, keys, folder):
    """curl fetches a third of each optimizer file, which is the size of its masters, 32 ranges at a time."""
    lines = []
    for key in keys:
        wanted = server.client.head_object(Bucket="bench", Key=key)["ContentLength"] // 3
        url = server.client_at(os.environ["AWS_ENDPOINT_URL"]).generate_presigned_url(
            "get_object", {"Bucket": "bench", "Key": key})
        for at in range(0, wanted, REQUEST_BYTES):
            lines.append(f'url="{url}"\nrange={at}-{min(at + REQUEST_BYTES, wanted) - 1}\nfail\ncreate-dirs\n'
                         f'output="{folder}/download/{len(lines)}"\n')
    (folder / "curl.conf").write_text("next\n".join(lines))
    script = 'curl -sS --parallel --parallel-immediate --parallel-max 32 -K "$0/curl.conf" && sync -f "$0"'
    return Job(["sh", "-c", script, folder], folder / "download")


def object_store(options, folder, server):
    table = Table(f"An object store, with {DELAY_SECONDS * 1000:.0f} ms added to each request", "Work", "Time",
                  "Resident", "Requests", "Fetched", "Time / download")
    os.environ.update(server.environment)
    server.client.create_bucket(Bucket="bench")
    program, proxy, model = options.shardscope, server.proxy, folder / "model.safetensors"
    write_model(model, ELEMENTS, TENSORS)

    def traffic_of(job):
        proxy.requests = []
        measure.run(job)
        return len(proxy.requests), sum(request.answered_bytes for request in proxy.requests)

    for stage in (2, 3):
        url, merged = f"s3://bench/zero{stage}", folder / "merged.safetensors"
        proxy.delay = DELAY_SECONDS
        written = measure.run(Job([program, "reshape", model, url, "--format", "deepspeed", "--zero-stage", stage,
                                   "--dp", RANKS]))
        table.row(
            f"`reshape` into ZeRO-{stage}", f"{written.seconds:.2f} s", f"{written.resident_mb:.0f} MB", "", "", ""
        )
        inspect = Job([program, "inspect", url])
        (sample,), (requests, fetched) = measure.best([inspect], options.repeats), traffic_of(inspect)
        share = fetched / (12 * ELEMENTS)
        table.row(f"ZeRO-{stage} `inspect`", f"{sample.seconds:.2f} s", f"{sample.resident_mb:.0f} MB", f"{requests}",
                  f"{share:.2%}", "", target="1 s, 1%", met=sample.seconds <= 1 and share < 0.01)
        merge = Job([program, "merge", url, merged], merged)
        shards = [key for key in server.keys("bench", f"zero{stage}/") if key.endswith("optim_states.pt")]
        sample, download = measure.best([merge, parallel_download(server, shards, folder)], options.repeats)
        (requests, fetched), ratio = traffic_of(merge), sample.seconds / download.seconds
        measure.run(Job([program, "diff", model, merged, "--weights-only"]))
        table.row(f"ZeRO-{stage} `merge`", f"{sample.seconds:.2f} s", f"{sample.resident_mb:.0f} MB", f"{requests}",
                  f"{fetched / (4 * ELEMENTS):.2f}x the masters", f"{ratio:.2f}x", target="1.25x, 512 MB",
                  met=ratio <= 1.25 and sample.resident_mb <= 512)


def slow_metadata(options, folder):
    table = Table("A file system that takes 1 ms for each open and stat", "Work", "Time", "Without the delay")
    library, model, source = folder / "nfs.so", folder / "small.safetensors", folder / "nfs/wide"
    subprocess.run(["cc", "-shared", "-fPIC", ROOT / "tests/interop/shared_file_system.c", "-o", library], check=True)
    write_model(model, 20_000_000, TENSORS)
    for stage in (2, 3):
        measure.run(Job([options.shardscope, "reshape", model, source, "--format", "deepspeed", "--zero-stage", stage,
                         "--dp", 1024, "--no-sync"], source))
        verify = [options.shardscope, "verify", source]
        slow, plain = measure.best([Job(["env", f"LD_PRELOAD={library}", "NFS_FAULTS=slow", *verify]), Job(verify)],
                                   options.repeats)
        table.row(f"`verify`, ZeRO-{stage} on 1,024 ranks", f"{slow.seconds:.2f} s", f"{plain.seconds:.2f} s",
                  target="1 s", met=slow.seconds < 1)


def run(options):
    folder = options.work / "stores"
    measure.remove(folder)
    folder.mkdir()
    slow_metadata(options, folder)
    if not object_server.is_available(options.build):
        sys.exit("This build has no object stores.")
    server = object_server.Server(folder)
    try:
        object_store(options, folder, server)
    finally:
        server.stop()
        measure.remove(folder)
