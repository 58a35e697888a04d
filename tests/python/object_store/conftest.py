import pytest

from bucket_nodes import BucketNodes
from buckets import Proxy, Server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("minio"), region="eu-test-1") as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    return s3_server.new_bucket()


@pytest.fixture
def proxy(s3_server):
    with Proxy(s3_server) as running:
        yield running


@pytest.fixture
def nodes(folder, bucket, proxy):
    with BucketNodes(folder, bucket, proxy) as started:
        yield started
