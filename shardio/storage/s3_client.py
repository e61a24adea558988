"""An S3 client in which botocore builds, signs and parses requests, and the calling thread sends them with urllib3.

botocore supplies the credential chain, endpoints and region redirects. It takes longer to build a request than urllib3
takes to send one, so it builds one download per bucket and minute. That is signed again for each other key, and reused
for each range: the `Range` header need not be signed. A presigned URL would put the signature into logs, and would omit
options that must be sent as headers.

There is no event loop or background thread, so a forked child only has to create its own client.
"""

import os
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import quote

import urllib3
from botocore.awsrequest import AWSPreparedRequest, AWSRequest, AWSResponse
from botocore.config import Config
from botocore.exceptions import ClientError
from botocore.httpsession import ProxyConfiguration, get_cert_path
from botocore.loaders import Loader, create_loader
from botocore.parsers import RestXMLParser
from botocore.session import Session
from botocore.signers import RequestSigner
from botocore.utils import get_environ_proxies

from shardio.storage.library_errors import get_http_status
from shardio.storage.ranges import IDENTITY_ENCODING

# botocore's retries would multiply the store's, and its default of 10 connections is less than the fetcher's threads.
_DEFAULT_CONFIG = {"max_pool_connections": 256, "retries": {"total_max_attempts": 1}}
_MAX_CACHED_SIGNATURES = 4096
_SIGNATURE_REUSE_SECONDS = 60
# The statuses with which S3 may respond to a request that is signed for the wrong region, or with an expired token.
_STALE_SIGNATURE_STATUSES = (301, 302, 307, 400, 403)
_CREDENTIAL_OPERATIONS = ("AssumeRole", "AssumeRoleWithWebIdentity", "CreateToken", "GetRoleCredentials")
_LINE_BREAK_PATTERN = re.compile(rb"[\r\n]")
_UPLOAD_BLOCK_BYTES = 2**19
_RAW_REQUEST_OPTIONS: dict[str, Any] = {
    "retries": False,
    "redirect": False,
    "preload_content": False,
    "decode_content": False,
    "assert_same_host": False,
}


@dataclass(frozen=True, slots=True)
class _SignedRequest:
    """An HTTP request with its connection pool. Its `repr` omits the headers, which contain credentials."""

    pool: urllib3.HTTPConnectionPool
    method: str
    target: str
    headers: dict[str, Any] = field(repr=False)

    def send_request(
        self, timeout: float, unsigned_headers: Mapping[str, str], body: Any = None
    ) -> urllib3.BaseHTTPResponse:
        headers = {**self.headers, **unsigned_headers}
        is_chunked = "Transfer-Encoding" in headers
        return self.pool.urlopen(
            self.method, self.target, body, headers, timeout=timeout, chunked=is_chunked, **_RAW_REQUEST_OPTIONS
        )


@dataclass(slots=True)
class _DownloadTemplate:
    """An unsigned `GetObject` that botocore has built for `key`, and the signed ones derived from it, by key."""

    key: str
    request: AWSRequest
    signer: RequestSigner
    creation_time: float
    signed_requests: dict[str, _SignedRequest] = field(default_factory=dict)

    def sign_request(self, key: str) -> AWSPreparedRequest:
        """Return the signed request for another `key` in the same bucket."""

        def replace_key(path: str) -> str:
            return path.removesuffix(_quote_key(self.key)) + _quote_key(key)

        request = _copy_request(self.request)
        request.url = replace_key(request.url)
        request.auth_path = request.auth_path and replace_key(request.auth_path)
        self.signer.sign("GetObject", request)
        return request.prepare()


@dataclass(slots=True)
class _Call:
    """What a call of botocore passes to the client's event handlers, and what they record of its latest request."""

    timeout: float
    download_headers: Mapping[str, str] = field(default_factory=dict)
    unsigned_download: tuple[AWSRequest, RequestSigner] | None = None
    exchange: tuple[_SignedRequest, urllib3.BaseHTTPResponse] | None = None


_current_call = ContextVar[_Call]("current_call")


class S3Client:
    """A thread-safe client for one process. Each `timeout` is the socket timeout in seconds.

    Args:
        session: The source of credentials and shared configuration.
        client_options: The keywords of `Session.create_client`, except `config`.
        config_options: The keywords of `botocore.config.Config`.
        default_parameters: Request parameters that are added to each operation that accepts them.
    """

    def __init__(
        self,
        session: Session,
        client_options: dict[str, Any],
        config_options: dict[str, Any],
        default_parameters: dict[str, Any],
    ) -> None:
        config = Config(**_DEFAULT_CONFIG | config_options)
        with _translate_missing_credentials():
            self._client = session.create_client("s3", config=config, **client_options)
        self._client.meta.events.register("before-send.s3", self._send_request)
        self._client.meta.events.register("before-sign.s3.GetObject", _record_unsigned_download)
        self._default_parameters = default_parameters
        self._templates: dict[str, _DownloadTemplate] = {}
        verify = client_options.get("verify")
        if verify is None:
            verify = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE", True)
        self._pool_manager = _create_pool_manager(self._client.meta.endpoint_url, self._client.meta.config, verify)

    def call_operation(self, method: str, timeout: float, **parameters: Any) -> Any:
        """Return the parsed response of botocore's `method`, such as "head_object". Raises `ClientError`."""
        return self._call_botocore(method, _Call(timeout), parameters)

    def open_download(
        self, object_parameters: dict[str, str], headers: Mapping[str, str], timeout: float
    ) -> urllib3.BaseHTTPResponse:
        """Send a `GetObject` with the unsigned `headers`, and return its unread response. Raises `ClientError`."""
        headers = {**headers, **IDENTITY_ENCODING}
        bucket = object_parameters["Bucket"]
        key = object_parameters["Key"]
        template = self._templates.get(bucket)
        is_plain_key = bool(key) and "VersionId" not in object_parameters
        if template and is_plain_key and 0 <= time.time() - template.creation_time < _SIGNATURE_REUSE_SECONDS:
            response = self._get_signed_download(template, key, timeout).send_request(timeout, headers)
            if response.status < 300:
                return response
            error_response = {"status_code": response.status, "headers": response.headers, "body": response.data}
            if response.status not in _STALE_SIGNATURE_STATUSES:
                template.signed_requests.pop(key, None)
                raise ClientError(RestXMLParser().parse(error_response, None), "GetObject")
            self._templates.pop(bucket, None)
        call = _Call(timeout, headers)
        self._call_botocore("get_object", call, object_parameters)
        assert call.unsigned_download is not None
        assert call.exchange is not None
        request, response = call.exchange
        if is_plain_key and call.unsigned_download[0].url.endswith(_quote_key(key)):
            self._templates[bucket] = _DownloadTemplate(key, *call.unsigned_download, time.time(), {key: request})
        return response

    def _get_signed_download(self, template: _DownloadTemplate, key: str, timeout: float) -> _SignedRequest:
        if request := template.signed_requests.get(key):
            return request
        # For S3 Express, signing may send a `CreateSession`.
        with _current_call.set(_Call(timeout)), _translate_missing_credentials():
            request = self._bind_request(template.sign_request(key))
        if len(template.signed_requests) < _MAX_CACHED_SIGNATURES:
            template.signed_requests[key] = request
        return request

    def _call_botocore(self, method: str, call: _Call, parameters: Mapping[str, Any]) -> Any:
        metadata = self._client.meta
        operation = metadata.service_model.operation_model(metadata.method_to_api_mapping[method])
        accepted_names = operation.input_shape.members
        defaults = {name: value for name, value in self._default_parameters.items() if name in accepted_names}
        with _current_call.set(call), _translate_missing_credentials():
            return getattr(self._client, method)(**{**defaults, **parameters})

    def _send_request(self, request: Any, event_name: str, **_: Any) -> AWSResponse:
        """Replace botocore's transport, which has one timeout per client and loads the CA bundle per connection."""
        call = _current_call.get()
        signed_request = self._bind_request(request)
        is_download = event_name.endswith(".GetObject")
        unsigned_headers = call.download_headers if is_download else {}
        response = signed_request.send_request(call.timeout, unsigned_headers, request.body)
        if is_download and response.status < 300:
            call.exchange = signed_request, response
            return AWSResponse(request.url, response.status, {}, None)  # The caller reads `response` directly.
        return AWSResponse(request.url, response.status, response.headers, response)

    def _bind_request(self, request: AWSPreparedRequest) -> _SignedRequest:
        # The path must be sent exactly as it was signed. `PoolManager.urlopen` would resolve any `..` in it.
        pool = self._pool_manager.connection_from_url(request.url)
        is_forwarded = pool.proxy and request.url.startswith("http:")
        target = request.url if is_forwarded else "/" + "".join(request.url.split("/", 3)[3:])
        # urllib3 does not wait for `100 Continue` before it sends the body.
        headers = {name: value for name, value in request.headers.items() if name != "Expect"}
        for name, value in headers.items():
            if _LINE_BREAK_PATTERN.search(os.fsencode(value)):  # The error of `http.client` would contain `value`.
                raise ValueError(f"the header {name} contains a line break. Remove it from the credentials or options")
        return _SignedRequest(pool, request.method, target, headers)


@contextmanager
def _translate_missing_credentials() -> Iterator[None]:
    """Raise `ValueError` for a missing token file, credential process or role, which is not a missing object."""
    try:
        yield
    except (FileNotFoundError, ClientError) as error:
        is_credential_request = isinstance(error, ClientError) and error.operation_name in _CREDENTIAL_OPERATIONS
        if isinstance(error, FileNotFoundError) or (is_credential_request and get_http_status(error) == 404):
            raise ValueError(f"the AWS credentials cannot be loaded: {error}. Check the AWS profile") from None
        raise


def _record_unsigned_download(request: AWSRequest, request_signer: RequestSigner, **_: Any) -> None:
    _current_call.get().unsigned_download = _copy_request(request), request_signer


def _quote_key(key: str) -> str:
    """Return `key` as botocore writes it in a URL."""
    return quote(key, safe="/~")


def _copy_request(request: AWSRequest) -> AWSRequest:
    copy = AWSRequest(request.method, request.url, dict(request.headers), auth_path=request.auth_path)
    copy.context = request.context | {"signing": dict(request.context.get("signing", {}))}
    return copy


def create_session(**options: Any) -> Session:
    """Return `Session(**options)` with the service models that this process or its parent has already parsed."""
    session = Session(**options)
    session.register_component("data_loader", _get_model_loader(session.get_config_variable("data_path")))
    return session


@cache
def _get_model_loader(data_path: str | None) -> Loader:
    return _ModelLoader(create_loader(data_path).search_paths, include_default_search_paths=False)


class _ModelLoader(Loader):  # type: ignore[misc]
    def list_available_services(self, type_name: str) -> list[str]:
        """Return a superset. botocore only checks a name against it, and would scan 400 directories twice for that."""
        return [name for path in self.search_paths if os.path.isdir(path) for name in os.listdir(path)]


def _create_pool_manager(endpoint: str, config: Config, verify: bool | str) -> urllib3.PoolManager:
    """Return connection pools with botocore's TLS and proxy settings."""
    pool_options: dict[str, Any] = {"maxsize": config.max_pool_connections, "blocksize": _UPLOAD_BLOCK_BYTES}
    if endpoint.startswith("https:"):
        pool_options["ssl_context"] = _create_ssl_context(verify, config.client_cert)
    proxies = ProxyConfiguration(config.proxies or get_environ_proxies(endpoint), config.proxies_config)
    proxy_url = proxies.proxy_url_for(endpoint)
    if not proxy_url:
        return urllib3.PoolManager(**pool_options)
    proxy_ssl_context = _create_ssl_context(
        proxies.settings.get("proxy_ca_bundle", True), proxies.settings.get("proxy_client_cert")
    )
    proxy_headers = proxies.proxy_headers_for(proxy_url)
    return urllib3.ProxyManager(
        proxy_url, proxy_headers=proxy_headers, proxy_ssl_context=proxy_ssl_context, **pool_options
    )


def _create_ssl_context(verify: bool | str, client_certificate: str | tuple[str, str] | None) -> ssl.SSLContext:
    """`verify` is a flag or a CA bundle's path. `client_certificate` is a path, or a certificate's and a key's."""
    try:
        context = ssl.create_default_context(cafile=get_cert_path(verify or True))
        if client_certificate:
            paths = [client_certificate] if isinstance(client_certificate, str) else client_certificate
            context.load_cert_chain(*paths)
    except OSError as error:  # A `FileNotFoundError` would be reported as a missing object.
        raise ValueError(f"the CA bundle or client certificate cannot be read: {error}") from None
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
