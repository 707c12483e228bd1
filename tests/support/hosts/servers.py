"""SeaweedFS and nginx, both behind TLS with a certificate from an authority of the soak's own."""

import json
import subprocess

S3_ENDPOINT, WEB = "https://s3:8333", "https://web"
_KEY = _SECRET = "dummy"

_NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 443 ssl;
        ssl_certificate {folder}/server.crt;
        ssl_certificate_key {folder}/server.key;
        root {folder}/served;
        autoindex on;
    }}
}}
"""


def configure(folder):
    """Returns the variables with which a client finds the servers and trusts them."""
    new = "openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    for arguments in [
        "-subj /CN=soak -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign",
        "-subj /CN=server -keyout server.key -out server.crt -CA ca.crt -CAkey ca.key "
        "-addext subjectAltName=DNS:s3,DNS:web -addext basicConstraints=CA:FALSE",
    ]:
        subprocess.run(f"{new} {arguments}".split(), cwd=folder, check=True, capture_output=True)
    (folder / "nginx.conf").write_text(_NGINX.format(folder=folder))
    user = {
        "name": "soak",
        "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    return {
        "SSL_CERT_FILE": str(folder / "ca.crt"),
        "AWS_CA_BUNDLE": str(folder / "ca.crt"),
        "AWS_ENDPOINT_URL": S3_ENDPOINT,
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def start_s3(host, folder):
    host.boot()
    return host.start(
        "server",
        *("weed", "server", "-dir=.", f"-ip={host.address}", "-ip.bind=0.0.0.0"),
        *("-master.telemetry=false", "-master.electionTimeout=1s", "-master.peers=none"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=32"),
        *("-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"),
        *(f"-s3.cert.file={folder}/server.crt", f"-s3.key.file={folder}/server.key"),
    )


def start_web(host, folder):
    host.boot()
    return host.start("server", "nginx", "-e", "stderr", "-p", ".", "-c", folder / "nginx.conf")
