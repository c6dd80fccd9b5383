"""The image's health check: succeeds if the relay in this container answers 200 at /healthz."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

port = int(os.environ["SANDBANK_PORT"])
if os.environ.get("SANDBANK_TLS_CERT"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the certificate is for the public name
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection: HTTPConnection = HTTPSConnection("127.0.0.1", port, timeout=6, context=context)
else:
    connection = HTTPConnection("127.0.0.1", port, timeout=6)
connection.request("GET", "/healthz")
sys.exit(connection.getresponse().status != 200)
