set -eu
server=/tmp/.sbx-server
say() { echo "sbx-bootstrap: $*" >&2; }
has() { command -v "$1" >/dev/null 2>&1; }
refuse() { say "$*"; rm -f "$server"; exit 1; }

# Whatever lay there may be executable already, and so may a copy made by cp.
[ -d /tmp ] || mkdir -m 1777 /tmp
rm -f "$server"
mounted=${SBX_SERVER_MOUNT:-}/${SBX_SERVER_URL##*/}
{ has wget && wget -q -O "$server" "$SBX_SERVER_URL"; } ||
    { has curl && curl -fsSL -o "$server" "$SBX_SERVER_URL"; } ||
    { [ -n "${SBX_SERVER_MOUNT:-}" ] && cat "$mounted" >"$server"; } ||
    refuse "cannot get $SBX_SERVER_URL with wget, with curl or from a mounted volume"

if has sha256sum; then
    digest=$(sha256sum <"$server") || refuse "sha256sum failed"
elif has openssl; then
    digest=$(openssl dgst -sha256 -r <"$server") || refuse "openssl failed"
elif [ "${SBX_ALLOW_UNVERIFIED_SERVER:-}" = 1 ]; then
    say "the server is not verified: this image has neither sha256sum nor openssl"
    digest=$SBX_SERVER_SHA256
else
    refuse "this image has neither sha256sum nor openssl; add one, or set SBX_ALLOW_UNVERIFIED_SERVER=1"
fi
[ "${digest%% *}" = "$SBX_SERVER_SHA256" ] ||
    refuse "the server's SHA-256 is ${digest%% *}, not $SBX_SERVER_SHA256"

chmod 700 "$server"
unset SBX_SERVER_URL SBX_SERVER_SHA256 SBX_SERVER_MOUNT SBX_ALLOW_UNVERIFIED_SERVER
exec "$server"
