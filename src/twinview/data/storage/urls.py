"""Parsing of URLs. Credentials are removed from a URL as it enters, and stay in this module's memory only."""

import hashlib
import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

from twinview.errors import TwinviewError

# A scheme has at least two characters, so a Windows drive letter is not one.
URL_PATTERN = re.compile(r"(?:\w+::)*[a-zA-Z][\w+.-]+://")
# A password may contain an unescaped slash. It is told from `host:port/` by not being a number.
URL_PARTS_PATTERN = re.compile(
    r"(?P<scheme>[^:]+)://(?:(?P<userinfo>[^/?]*|[^/@:\[]*:(?!\d*(?:[/?]|$))[^@]*(?:@[^/?]*)?)@)?(?P<host>[^/?]*)(?P<path>.*)",
    re.DOTALL,
)
# The query parameters that signed URLs and API keys use.
SECRET_PARAMETER_PATTERN = re.compile(
    r"(^x-(amz|goog|oss)-|sig|token|key|auth|cred|secret|pass|pwd|session|policy|expires|accessid|hmac|jwt|^code$)",
    re.IGNORECASE,
)
# Any other parameter of an HTTP URL may be a secret too, unless it selects an image or its format, or is a short
# number. The path within an archive may follow the number.
PUBLIC_PARAMETER_PATTERN = re.compile(
    r"(id|name|file|filename|path|size|format|fm|fit|crop|auto|raw|download|export|alt|v|version|versionid|redacted)=.*"
    r"|(\w+=)?\d{1,10}(/.*)?|",
    re.IGNORECASE,
)
# The fragment of a row, a frame or a box is no part of the query before it.
SAMPLE_FRAGMENT_PATTERN = re.compile(r"#(row|t|xywh)=[^#?/]*$")
PUBLIC_PARAMETERS_VARIABLE = "TWINVIEW_PUBLIC_URL_PARAMETERS"
REDACTED_URL_PATTERN = re.compile(r"[?&]redacted=[0-9a-f]+$")
# A URL whose last segment has no extension, or that of a script, may identify its file by the secret alone.
SCRIPT_PATH_PATTERN = re.compile(r"(/[^/.]+|\.(php|aspx?|ashx|jsp|cgi))$", re.IGNORECASE)
SECRET_DIGEST_LENGTH = 16
HTTP_SCHEMES = ("http", "https")
# The chained URLs that have an equivalent: twinview has its own cache, and reads an archive as a directory.
CACHE_CHAIN_PATTERN = re.compile(r"^((simplecache|filecache|blockcache)::)+")
ARCHIVE_CHAIN_PATTERN = re.compile(r"(?:zip|tar)://(?P<member>.*?)::(?P<archive>.+)", re.DOTALL)
# These fsspec protocols open another URL, evaluate templates or run programs, which a manifest must not cause.
INDIRECT_SCHEMES = {
    *("simplecache", "filecache", "blockcache", "cached", "zip", "tar", "libarchive"),
    *("reference", "dir", "generic", "asyncwrapper", "async_wrapper", "dask", "git", "dvc"),
}

_registered_origins: set[str] = set()
_userinfo_by_origin: dict[str, str] = {}
_signed_paths_by_url: dict[str, str] = {}


def is_url(text: str) -> bool:
    """Distinguish a URL from a local path.

    Args:
        text: A path or a URL.

    Returns:
        Whether it starts with a scheme, such as `s3://`.
    """
    return "://" in text and URL_PATTERN.match(text) is not None


def is_http_url(text: str) -> bool:
    """Check for a URL whose query is not part of the file's name.

    Args:
        text: A result of `register_url`.

    Returns:
        Whether its scheme is http or https.
    """
    return text.partition("://")[0] in HTTP_SCHEMES


def register_url(text: str) -> str:
    """Remove the credentials from a URL, and remember them for the requests of this process.

    Args:
        text: A URL or a local path, as the user gave it.

    Returns:
        The text that identifies the file everywhere else. It is a local path for a `file://` URL.

    Raises:
        TwinviewError: If the URL would make fsspec open a second URL or run a program.
    """
    if not is_url(text):
        return text
    if fragment := SAMPLE_FRAGMENT_PATTERN.search(text):
        return register_url(text[: fragment.start()]) + fragment[0]
    text = CACHE_CHAIN_PATTERN.sub("", text)
    if chain := ARCHIVE_CHAIN_PATTERN.fullmatch(text):
        return f"{register_url(chain['archive'])}/{chain['member'].strip('/')}".removesuffix("/")
    parts = URL_PARTS_PATTERN.fullmatch(text)
    if parts is None or parts["scheme"].lower() in INDIRECT_SCHEMES or re.search(r"::\w+://", text):
        raise TwinviewError(
            f"A URL that starts with {text.partition(':')[0]}: and leads to another file system is not supported. "
            "Give the URL of the data itself, such as s3://bucket/images.zip/train."
        )
    scheme = parts["scheme"].lower()
    if scheme in ("file", "local"):
        return re.sub(r"^/(?=[a-zA-Z]:/)", "", unquote(text.partition("://")[2]))  # file:///C:/x has a drive letter.
    userinfo = parts["userinfo"]
    origin = f"{scheme}://{parts['host']}"
    if userinfo and (":" in userinfo or scheme in HTTP_SCHEMES):
        _userinfo_by_origin[origin] = userinfo
    elif userinfo:  # A name without a password is part of the address, as in abfs://container@account.
        origin = f"{scheme}://{userinfo}@{parts['host']}"
    _registered_origins.add(origin)
    public_path = _remove_secret_parameters(parts["path"], is_http=scheme in HTTP_SCHEMES)
    if public_path != parts["path"]:
        _signed_paths_by_url[origin + public_path] = parts["path"]
    return origin + public_path


def split_origin(url: str) -> tuple[str, str]:
    """Split a URL after its host.

    Args:
        url: A result of `register_url`.

    Returns:
        The scheme with the host, and the rest, which is empty or starts with a slash or a question mark.
    """
    match = re.match(r"[^:]+://[^/?]*", url)
    assert match is not None
    return match[0], url[match.end() :]


def is_registered_host(url: str) -> bool:
    """Check whether twinview may contact a URL that it finds in a saved run.

    Args:
        url: A URL without credentials.

    Returns:
        Whether the user has given this process a URL of the same host or bucket.
    """
    return split_origin(url)[0] in _registered_origins


def restore_credentials(url: str) -> tuple[str, str]:
    """Add the credentials that were given for a URL: a password for its host, and a signature for exactly this URL.

    Args:
        url: A result of `register_url`.

    Returns:
        The parts of `split_origin`, with credentials. They must reach nothing but the request.
    """
    origin, path = split_origin(url)
    if userinfo := _userinfo_by_origin.get(origin):
        origin = origin.replace("://", f"://{userinfo}@")
    return origin, _signed_paths_by_url.get(url, path)


def has_unknown_query(url: str) -> bool:
    """Check for a URL whose query was redacted by another process. Without it, a server may send a different file.

    Args:
        url: A result of `register_url`.

    Returns:
        Whether the URL ends in the digest of parameters that this process has not been given.
    """
    return REDACTED_URL_PATTERN.search(url) is not None and url not in _signed_paths_by_url


def copy_signature(pattern: str, urls: Iterable[str]) -> None:
    """Give the URLs that a pattern names the signed query that the user gave with the pattern, if any.

    Args:
        pattern: A result of `register_url`.
        urls: Its expansions.
    """
    if signed_path := _signed_paths_by_url.get(pattern):
        for url in urls:
            _signed_paths_by_url[url] = f"{split_origin(url)[1].partition('?')[0]}?{signed_path.partition('?')[2]}"


def remove_credentials(message: str, origin: str) -> str:
    """Remove credentials from the message of a library's exception.

    Args:
        message: Text that may quote a request.
        origin: The first result of `restore_credentials` for that request.

    Returns:
        The message without the password and without any query string.
    """
    if userinfo := origin.partition("://")[2].rpartition("@")[0]:
        password = userinfo.rpartition(":")[2] or userinfo
        for secret in (userinfo, password, unquote(password)):
            message = message.replace(secret, "***")
    return re.sub(r"\?[^\s'\"]+", "", re.sub(r"(?<=://)[^\s/@]+@", "", message))


def _remove_secret_parameters(path_and_query: str, is_http: bool) -> str:
    """Remove the parameters that may be secret. A digest replaces those that may also identify the file."""
    path, _, query = path_and_query.partition("?")
    if not query:
        return path_and_query
    parameters = query.split("&")
    declared_names = os.environ.get(PUBLIC_PARAMETERS_VARIABLE, "").replace(",", " ").split()
    candidates = [item for item in parameters if item.partition("=")[0] not in declared_names]
    secrets = [item for item in candidates if "=" in item and SECRET_PARAMETER_PATTERN.search(item.partition("=")[0])]
    unknown_parameters = []
    if is_http and "*" not in declared_names:  # In other schemes, the query is a part of the object's name.
        unknown_parameters = [
            item for item in candidates if item not in secrets and not PUBLIC_PARAMETER_PATTERN.fullmatch(item)
        ]
    if not (secrets or unknown_parameters):
        return path_and_query
    public_parameters = [item for item in parameters if item not in secrets + unknown_parameters]
    if digested_parameters := unknown_parameters + (secrets if SCRIPT_PATH_PATTERN.search(path) else []):
        digest = hashlib.sha256(ascii(digested_parameters).encode()).hexdigest()[:SECRET_DIGEST_LENGTH]
        public_parameters.append(f"redacted={digest}")
    return f"{path}?{'&'.join(public_parameters)}".removesuffix("?")
