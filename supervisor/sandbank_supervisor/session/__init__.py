"""A session and its agents. Each module uses only those below it in this list.

run_agent   one coding agent in one call
session     `Session`: opening, closing, the orchestrator's calls, and dispatching events
waits       tells the relay who waits, and learns of deadlocks
team        which agents there are, and who may join them
requests    what code in a sandbox asks of the supervisor
resume      what an earlier supervisor of the run has left
tasks       one Task from call to result
agent       one agent's life, from its registration to its one result
review      the check and the schema that an agent's work must pass
services    the servers that agents list in `services`
prepare     runs `[prepare]` once, and decides what is installed in each folder
folder      an agent's working folder, and merging its edits back
slots       which sub-agents may work now
questions   approvals and questions, which a person answers through the relay
listeners   the user's callbacks for mail, context and state
link        the calls to the relay
"""
