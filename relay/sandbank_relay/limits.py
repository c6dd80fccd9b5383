"""The bounds that are not settings. docs/reference/protocol.md lists them for users."""

MIB = 1024 * 1024

NESTING = 128
CALLS_IN_BATCH = 1_000
BATCH_RESPONSE_BYTES = 32 * MIB
STEPS_OF_SESSION = 250  # in one commit
WAITING_STEPS = 100_000  # past this many of one session, its HTTP requests are refused
BROADCAST_BYTES = 128 * MIB  # of all its copies, which are written in one commit
IDS_IN_CALL = 100_000
NAME_LENGTH = 512
TRACE_LENGTH = 512
DURATION_MS = 366 * 24 * 3600 * 1000

PAGE_ITEMS = 1_000
PAGE_BYTES = 8 * MIB

WAIT_MS = 300_000
WAITS_OF_CALLER = 100

AGENTS = 1_000
CONTEXT_KEYS = 100_000
JOBS = 100_000
JOB_BYTES = 256 * MIB  # for the payloads of a session's jobs, and again for their results
JOB_DEPENDENCIES = 10_000
JOB_ATTEMPTS = 1_000
ATTEMPT_RESULT_BYTES = 32 * 1024  # a failed attempt keeps only the end of a larger result
OPEN_QUESTIONS = 10_000
QUESTION_BYTES = 256 * MIB  # of the open questions; those to the orchestrator hold their payload
LOCKS = 10_000
CIRCLES = 100

DELIVERY_ATTEMPTS = 10
IDEMPOTENCY_MS = 600_000
IDEMPOTENCY_KEYS = 10_000

RENEWAL_AFTER_OUTAGE_MS = 60_000  # the most that a lock or a claim is extended by
CLOSING_TOKEN_MS = 600_000
AUTHENTICATION_SECONDS = 10
SILENT_SOCKET_SECONDS = 40
PUSH_BYTES = MIB  # no message is taken for a socket that has this much unsent
UNSENT_BYTES = 32 * MIB  # a socket that has this much unsent is closed
OPEN_CALLS_OF_SOCKET = 2_000  # past either of these two, a socket is not read
OPEN_BYTES_OF_SOCKET = 16 * MIB
