"""The shell after `eval "$(sbx local env)"`."""

import contextlib
import socket
import ssl
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler
from urllib.parse import urlsplit

import pytest
from web import Handler, Web

# Not loopback's usual address, which is exempt from the proxy.
SITE = "127.0.0.2"
STATUS = "curl -s -o /dev/null -w '%{http_code} %{http_connect}'"


@pytest.fixture
def site(sh):
    """An HTTPS server whose certificate is among the system's roots, with a wheel and a repo."""
    sh(f"""
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=site \
            -addext subjectAltName=IP:{SITE} -keyout site.key -out site.pem
        mkdir -p www/wheels roots; cp site.pem roots; openssl rehash roots
        git init -q source; git -C source -c user.name=n -c user.email=e commit -qm one --allow-empty
        git clone -q --bare source www/repo.git; git -C www/repo.git update-server-info
    """)
    with zipfile.ZipFile(sh.home / "www/wheels/tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
    server = Web(None, lambda *a: SimpleHTTPRequestHandler(*a, directory=sh.home / "www"))
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(sh.home / "site.pem", sh.home / "site.key")
    server.socket.close()
    server.socket = tls.wrap_socket(socket.create_server((SITE, 0)), server_side=True)
    sh.env |= {"SSL_CERT_DIR": str(sh.home / "roots"), "GIT_SSL_CAINFO": str(sh.home / "site.pem")}
    with server:
        yield f"https://{SITE}:{server.socket.getsockname()[1]}"


class CompanyProxy(Handler):
    def do_CONNECT(self):
        self.server.requests.append((self.path, self.headers["proxy-authorization"]))
        host, port = self.path.split(":")
        far = socket.create_connection((host, port))
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")

        def pump(source, sink):
            with contextlib.suppress(OSError):
                while piece := source.recv(65536):
                    sink.sendall(piece)

        threading.Thread(target=pump, args=[self.connection, far], daemon=True).start()
        pump(far, self.connection)


def test_pip_git_and_curl_go_through_the_tunnel(sh, site):
    sh.evaluate("sbx local env")
    assert sh(f"{STATUS} {site}/") == "200 200"
    sh(f"pip download -q --no-index --disable-pip-version-check -f {site}/wheels/ tiny")
    assert sh(f"git clone -q {site}/repo.git; git -C repo log --format=%s; ls *.whl").split() == [
        "one",
        "tiny-1-py3-none-any.whl",
    ]


def test_the_systems_own_roots_stay_trusted(sh):
    def roots(file):
        return set(ssl.create_default_context(cafile=file).get_ca_certs(binary_form=True))

    sh.evaluate("sbx local env")
    system = roots("/etc/ssl/certs/ca-certificates.crt")
    assert system and system < roots(sh.env["SSL_CERT_FILE"])


def test_the_tunnel_is_only_for_those_who_have_its_password(sh, site):
    sh.evaluate("sbx local env")
    door = urlsplit(sh.env["HF_ENDPOINT"]).netloc
    for login in ["", "sbx:wrong@", f"sbx:{sh.env['HF_TOKEN']}@"]:
        for url in [site, "https://job--49983.jobs.sbx.test"]:
            assert sh(f"{STATUS} -x http://{login}{door} {url} || true") == "000 407"
    password = urlsplit(sh.env["HTTPS_PROXY"]).password
    assert sh(f"{STATUS} -H 'authorization: Bearer {password}' {door}/api/jobs/me") == "401 000"
    assert sh(f"{STATUS} -x $HTTPS_PROXY http://{SITE}/") == "401 000"


def test_an_earlier_proxy_goes_on_being_used(sh, site):
    with Web(None, CompanyProxy) as company:
        sh.env["https_proxy"] = company.url.replace("//", "//me:pw@")
        for _ in range(2):
            sh.evaluate("sbx local env")
        assert sh(f"{STATUS} {site}/") == "200 200"
        sh("hf sandbox create")
        assert company.requests == [(urlsplit(site).netloc, "Basic bWU6cHc=")]
    sh.evaluate("sbx local env --unset")
    assert "http:// proxy" in sh.error("sbx local env", https_proxy="socks5://127.0.0.1:1")


@pytest.mark.parametrize("exceptions", ["*", ".test,example.org"])
def test_no_setting_of_the_users_leads_past_the_backend(sh, exceptions):
    dead = "http://127.0.0.1:1"
    sh.env |= {"NO_PROXY": exceptions, "HTTP_PROXY": dead, "ALL_PROXY": dead}
    sh.env |= {"HF_HUB_OFFLINE": "1", "HF_PROFILE": "work", "HF_OIDC_RESOURCE": "lab/repo"}
    sh.evaluate("sbx local env")
    assert sh("hf sandbox exec $(hf sandbox create -q) -- echo here") == "here"


def test_it_can_be_repeated_and_undone_and_leaves_the_users_files_alone(sh):
    token = sh.home / "hf/token"
    token.parent.mkdir()
    token.write_text("hf_stored")
    sh.env |= {"HF_HOME": str(token.parent), "HF_TOKEN": "hf_mine", "NO_PROXY": "it's $(odd)"}
    sh.env["SBX_HOME"] = str(sh.home / "a 'b' $c")
    before = dict(sh.env)
    assert "hf_mine" not in sh("sbx local env; dash -c 'eval \"$(sbx local env)\"'")
    sh.evaluate("sbx local env")
    assert "sbx local env --unset" in sh.run("sbx local stop").stderr
    sh.evaluate("sbx local env")
    sh("hf sandbox create")
    assert (sh.env["HF_HOME"], token.read_text()) == (before["HF_HOME"], "hf_stored")
    sh.evaluate("sbx local env --unset")
    assert sh.env == before


def test_the_backend_stays_up_until_it_is_stopped(sh):
    sh.env["SBX_LOCAL_IDLE_TIMEOUT"] = "0.1"
    sh.evaluate("sbx local env")
    assert sh.json("sleep 1.5; sbx local stop --json") == {"stopped": True}


def test_the_authority_is_good_for_job_names_only_and_its_key_is_nowhere(sh):
    sh.evaluate("sbx local env")
    ours = ssl.DER_cert_to_PEM_cert(
        ssl.PEM_cert_to_DER_cert("-----BEGIN" + sh("cat $SSL_CERT_FILE").split("-----BEGIN")[-1])
    )
    described = " ".join(sh('openssl x509 -noout -text <<<"$PEM"', PEM=ours).split())
    assert "CA:TRUE, pathlen:0" in described
    assert (
        "Name Constraints: critical Permitted: DNS:jobs.sbx.test "
        "Excluded: IP:0.0.0.0/0.0.0.0 IP:0:0:0:0:0:0:0:0/0:0:0:0:0:0:0:0 "
    ) in described
    assert sh("grep -rl 'PRIVATE KEY' . || true") == ""

    # As Python 3.13 checks by default.
    code = """
import httpx2, ssl
tls = ssl.create_default_context()
tls.verify_flags |= ssl.VERIFY_X509_STRICT
print(httpx2.get("https://job--49983.jobs.sbx.test", verify=tls).status_code)
"""
    assert sh('python -c "$CODE"', CODE=code) == "401"
