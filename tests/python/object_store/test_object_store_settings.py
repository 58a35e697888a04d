"""Tests where a node finds its credentials and endpoint, and what it says about bad settings."""

import json
import ssl
import subprocess
import urllib.parse

import pytest

import blocks
from bucket_nodes import await_uploads, stat
from buckets import ACCESS_KEY, KEYS, SECRET_KEY, MockServer, Proxy, Response, environment, s3_error
from processes import PROGRAM, eventually


def assert_uploads(node, number=1):
    blocks.save(node.store, number)
    await_uploads(node.store)
    assert stat(node.store, "uploaded_bytes") == 8 * blocks.PAGE_BYTES


@pytest.fixture
def temporary(s3_server):
    """Real credentials with a session token, as the fields of a reply."""
    role = {"RoleArn": "arn:aws:iam::1:role/cache", "RoleSessionName": "test"}
    made = s3_server.client("sts").assume_role(**role)["Credentials"]
    return made | {"Expiration": made["Expiration"].strftime("%Y-%m-%dT%H:%M:%SZ")}


def as_json(credentials):
    fields = {name.replace("SessionToken", "Token"): text for name, text in credentials.items()}
    return Response(200, json.dumps(fields).encode())


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", " \r\n")])
def test_a_profile_gives_the_keys_and_the_endpoint(nodes, folder, proxy, start, newline):
    config = ["[profile team]", "; a comment", "Region=eu-test-1", f"endpoint_url = {proxy.url}/"]
    config += ["s3 =", "  endpoint_url = nested", "[default]", "endpoint_url = another profile's"]
    keys = [
        "[team]",
        f"  aws_access_key_id = {ACCESS_KEY}",
        f"  aws_secret_access_key={SECRET_KEY}",
    ]
    variables = {"AWS_PROFILE": "team", "AWS_ENDPOINT_URL": ""}
    for name, lines in {"AWS_CONFIG_FILE": config, "AWS_SHARED_CREDENTIALS_FILE": keys}.items():
        (folder / name).write_bytes((start + newline.join(lines)).encode())
        variables[name] = str(folder / name)
    node = nodes.start(variables=variables)
    assert_uploads(node)
    assert stat(node.store, "failed_requests") == 0


def test_credentials_that_are_refused_are_read_again(nodes, folder):
    file = folder / "credentials"
    text = f"[default]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={{}}\n"
    file.write_text(text.format("an-expired-secret"))
    node = nodes.start(variables={"AWS_SHARED_CREDENTIALS_FILE": str(file)})
    assert eventually(lambda: "check the AWS credentials" in node.log())
    file.write_text(text.format(SECRET_KEY))
    assert_uploads(node)
    assert "an-expired-secret" not in node.log()


def test_a_web_identity_is_exchanged_at_sts(nodes, folder, temporary):
    fields = "".join(f"<{name}>{text}</{name}>" for name, text in temporary.items())
    result = "AssumeRoleWithWebIdentityResult"
    reply = f"<Response><{result}><Credentials>{fields}</Credentials></{result}></Response>"
    (folder / "token").write_text("a.web+token\n")
    with MockServer(lambda request: Response(200, reply.encode())) as sts:
        variables = {
            "AWS_WEB_IDENTITY_TOKEN_FILE": str(folder / "token"),
            "AWS_ROLE_ARN": "arn:aws:iam::1:role/cache",
            "AWS_ENDPOINT_URL_STS": sts.url,
        }
        assert_uploads(nodes.start(variables=variables))
    (request,) = sts.requests
    form = urllib.parse.parse_qs(request.body.decode())
    assert form["WebIdentityToken"] == ["a.web+token"]
    assert form["RoleArn"] == [variables["AWS_ROLE_ARN"]]


def test_a_containers_credentials_are_renewed_when_they_expire(nodes, temporary):
    replies = [as_json(temporary | {"Expiration": "2020-01-01T00:00:00Z"}), as_json(temporary)]
    with MockServer(lambda request: replies.pop(0)) as agent:
        variables = {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{agent.url}/v1/credentials",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN": "pod token",
        }
        assert_uploads(nodes.start(variables=variables))
        assert eventually(lambda: not replies)
    assert [request.headers["authorization"] for request in agent.requests] == ["pod token"] * 2


def test_an_instances_role_is_used(nodes, temporary):
    roles = "/latest/meta-data/iam/security-credentials/"

    def respond(request):
        if (request.method, request.path) == ("PUT", "/latest/api/token"):
            return Response(200, b"ticket")
        if request.headers.get("x-aws-ec2-metadata-token") != "ticket":
            return Response(401)
        return {roles: Response(200, b"cache\n"), roles + "cache": as_json(temporary)}[request.path]

    with MockServer(respond) as service:
        variables = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": service.url}
        assert_uploads(nodes.start(variables=variables | {"AWS_EC2_METADATA_DISABLED": "false"}))


def test_https_trusts_only_the_given_authority(nodes, folder, s3_server):
    certificate, key = folder / "certificate", folder / "key"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=s3"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Proxy(s3_server, tls) as proxy:
        variables = KEYS | {"no_proxy": "*"}
        untrusting = nodes.start(endpoint=proxy.url, variables=variables)
        assert eventually(lambda: "certificate" in untrusting.log())
        assert not proxy.requests
        variables["AWS_CA_BUNDLE"] = str(certificate)
        assert_uploads(nodes.start(endpoint=proxy.url, variables=variables))


def test_bad_settings_are_refused_with_a_remedy(bucket, folder):
    (folder / "sso").write_text("[default]\nsso_session = company\n")
    url = ("--object-store", bucket.url)
    cases = [
        (("--object-store", "s3://missing/cache"), KEYS, "'missing' does not exist; create it"),
        (("--object-store", "https://bucket/cache"), KEYS, "write it as s3://BUCKET/PREFIX"),
        (("--object-store", "s3://key:secret@bucket"), KEYS, "write it as s3://BUCKET/PREFIX"),
        (("--object-store", "s3://bucket/../other"), KEYS, "write it as s3://BUCKET/PREFIX"),
        (("--object-store", "s3://"), KEYS, "write it as s3://BUCKET/PREFIX"),
        ((*url, "--object-store-size", "1MiB"), KEYS, "give at least 16 MiB"),
        ((*url, "--object-store-connections", "0"), KEYS, "give 1 to 1024"),
        (("--object-store-size", "1GiB"), KEYS, "requires --object-store"),
        (url, {}, "there are no AWS credentials; set AWS_ACCESS_KEY_ID"),
        (url, {"AWS_ACCESS_KEY_ID": ACCESS_KEY}, "incomplete or malformed"),
        (url, KEYS | {"AWS_SESSION_TOKEN": "a\r\nheader: b"}, "incomplete or malformed"),
        (url, KEYS | {"AWS_PROFILE": "typo"}, "has the profile 'typo'; check AWS_PROFILE"),
        (url, KEYS | {"AWS_REGION": "a.b/c"}, "is not a region"),
        (url, KEYS | {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "give it as https://HOST:PORT"),
        (url, {"AWS_CONFIG_FILE": str(folder / "sso")}, "`sso_session`, which is not supported"),
    ]
    for flags, variables, message in cases:
        command = [PROGRAM, "serve", "--socket", folder / "socket", "--memory", "16MiB", *flags]
        env = environment(bucket.server.url, variables)
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)
        assert done.returncode != 0
        assert message in done.stderr
        assert "secret@" not in done.stderr
    assert not bucket.sizes()


def test_doctor_tries_each_kind_of_request(bucket, proxy):
    def finding():
        command = [PROGRAM, "doctor", "--memory", "16MiB", "--object-store", bucket.url]
        done = subprocess.run(command, env=environment(proxy.url), capture_output=True, text=True)
        return done.returncode, done.stdout

    code, report = finding()
    assert (code, f" {bucket.url} can be listed" in report) == (0, True)
    assert not bucket.sizes()
    proxy.fault = lambda request: request.method == "DELETE" and s3_error(403, "AccessDenied")
    code, report = finding()
    assert (code, "AccessDenied" in report) == (1, True)
