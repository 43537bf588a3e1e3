"""Queue an EmailMessage, for a worker to send by SMTP."""

import copy
import smtplib
import ssl
import time
from contextlib import closing, suppress
from email import policy
from email.errors import InvalidHeaderDefect
from email.message import Message
from email.utils import formatdate, make_msgid
from typing import Any, Unpack

import callq

_SETTINGS = ("host", "port", "security", "username", "password", "ca_file", "timeout")
_PORTS = {"starttls": 587, "tls": 465, "none": 25}
# What a job for some of the recipients takes over from the job for all of them.
_INHERITED = ("queue", "priority", "max_tries", "backoff", "timeout", "keep_for", "throttle", "meta")


def send(
    message: Message,
    sender: str | None = None,
    recipients: list[str] | str | None = None,
    **options: Unpack[callq.Options],
) -> callq.Handle:
    """Queue a message. Its envelope comes from its headers, unless `sender` or `recipients` is given."""
    if not isinstance(message, Message):
        raise callq.InvalidJob(f"Cannot queue a {type(message).__name__} as mail. Pass an email.message.EmailMessage.")
    # A message that is being passed on is addressed by its Resent- headers.
    resent = "Resent-" * any(name.lower().startswith("resent-") for name in message)
    if recipients is None:
        recipients = [value for name in ("To", "Cc", "Bcc") for value in message.get_all(resent + name, [])]
    fields = [recipients] if isinstance(recipients, str) else recipients
    addresses = list(dict.fromkeys(address for field in fields for address in _addresses(field)))
    origin = next(iter(_addresses(sender or message[f"{resent}Sender"] or message[f"{resent}From"] or "")), "")
    if not origin or not addresses:
        missing = "To, Cc or Bcc" if origin else "From"
        raise callq.InvalidJob(f"Cannot queue mail with no {resent}{missing} address. Set that header.")
    message = copy.copy(message)
    # Deleting a header also gives the copy a header list of its own.
    del message["Bcc"], message["Resent-Bcc"]
    if "Date" not in message:
        message["Date"] = formatdate(localtime=True)
    # Set now, so that every try carries the same one.
    if "Message-ID" not in message:
        message["Message-ID"] = make_msgid(domain=origin.rpartition("@")[2])
    is_plain = "".join([origin, *addresses]).isascii()
    text = message.as_bytes(policy=message.policy.clone(linesep="\r\n") if is_plain else policy.SMTPUTF8)
    # As text: bytes would be stored as base64, which attachments are already.
    return callq.push(callq.call(deliver, text.decode(errors="surrogateescape"), origin, addresses), **options)


def _addresses(field: object) -> list[str]:
    # The parser reads up to a mistake, and would drop whoever comes after it.
    header: Any = field if hasattr(field, "addresses") else policy.default.header_factory("To", str(field))
    if any(isinstance(defect, InvalidHeaderDefect) for defect in header.defects):
        raise callq.InvalidJob(
            f'Cannot read every address in "{field}". Separate them with commas, and quote a name that has punctuation.'
        )
    return [address.addr_spec for address in header.addresses]


def deliver(text: str, sender: str, recipients: list[str]) -> dict[str, list[str]]:
    """The job. It returns who got the mail, and the ids of any jobs that it pushed for those who did not."""
    try:
        refused = _transmit(text.encode(errors="surrogateescape"), sender, recipients)
    except smtplib.SMTPRecipientsRefused as error:
        # After a 421 the server hangs up, and those that it had accepted get nothing either.
        refused = {address: error.recipients.get(address, (421, b"not tried")) for address in recipients}
    except smtplib.SMTPResponseException as error:
        if error.smtp_code >= 500:
            raise callq.Fail(f"The mail server said {error.smtp_code} {error.smtp_error!r}") from error
        raise
    for_now = [address for address, (code, _) in refused.items() if code < 500]
    for_good = [address for address, (code, _) in refused.items() if code >= 500]
    if len(for_good) == len(recipients):
        raise callq.Fail(f"The mail server refused every recipient: {refused}")
    if len(for_now) == len(recipients):
        raise smtplib.SMTPRecipientsRefused(refused)
    # A retry of this job would reach everyone again, so those who are left get jobs of their own.
    rest = _push_surely([callq.call(deliver, text, sender, group) for group in (for_now, for_good) if group])
    return {"sent": [address for address in recipients if address not in refused], "jobs": [job.id for job in rest]}


def _push_surely(jobs: list[dict[str, Any]]) -> list[callq.Handle]:
    job = callq.current_job()
    inherited = {key: job[key] for key in _INHERITED if key in job}
    keyed = [each | inherited | {"unique": f"mail {job.id} {index}"} for index, each in enumerate(jobs)]
    while True:
        with suppress(callq.StoreError):
            return callq.push_many(keyed)
        time.sleep(1)


def _transmit(text: bytes, sender: str, recipients: list[str]) -> dict[str, tuple[int, bytes]]:
    settings = callq.plugin_settings("mail")
    security = settings.get("security", "tls" if str(settings.get("port")) == "465" else "starttls")
    if unknown := sorted(settings.keys() - _SETTINGS):
        raise callq.SettingsError(
            f'[plugin.mail] has the unknown key "{unknown[0]}". It takes: {", ".join(_SETTINGS)}.'
        )
    if "host" not in settings or security not in _PORTS:
        raise callq.SettingsError('[plugin.mail] needs a host, and a security of "starttls", "tls" or "none".')
    if not f"{settings.get('username')}{settings.get('password')}".isascii():
        raise callq.SettingsError("[plugin.mail] needs a username and a password in ASCII, as smtplib sends no others.")
    address = settings["host"], int(settings.get("port", _PORTS[security]))
    timeout = float(settings.get("timeout", 60))
    context = ssl.create_default_context(cafile=settings.get("ca_file"))
    implicit = security == "tls"
    server = (
        smtplib.SMTP_SSL(*address, timeout=timeout, context=context)
        if implicit
        else smtplib.SMTP(*address, timeout=timeout)
    )
    with closing(server):
        if security == "starttls":
            server.starttls(context=context)
        server.ehlo_or_helo_if_needed()
        if "username" in settings:
            server.login(settings["username"], str(settings.get("password", "")))
        extensions = ["BODY=8BITMIME"] if server.has_extn("8bitmime") and not text.isascii() else []
        extensions += [] if "".join([sender, *recipients]).isascii() else ["SMTPUTF8"]
        refused = server.sendmail(sender, recipients, text, extensions)
        # The mail is sent, so a bad goodbye must not bring a retry.
        with suppress(OSError):
            server.quit()
    return refused
