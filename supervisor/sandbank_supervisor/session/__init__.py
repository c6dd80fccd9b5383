"""A session and its agents. Each module imports only the modules below it in this list.

run_agent      runs one coding agent in one call
session        `Session`: opening, closing, the orchestrator's calls, and dispatching events
waits          tells the relay who is waiting, and reads back the deadlocks
team           which agents there are, and which may be added
requests       answers what code in a sandbox asks of the supervisor
resume         reads what an earlier supervisor of the run has left
tasks          starts or finds a Task, and makes its result
lifecycle      takes one agent from its registration to its one result
agent_sandbox  sets up an agent's sandbox, and takes it down
agent          `Agent`, through which the user's code follows one agent
review         the check and the schema that an agent's work must pass
services       the servers that agents list in `services`
prepare        runs `[prepare]` once, and decides what is installed in each folder
slots          which sub-agents may work now
questions      approvals and questions, which a person answers through the relay
listeners      the user's callbacks for mail, context and state
link           the calls to the relay
run_view       what the console shows from the run's folder
folder         an agent's working folder, and merging its edits back
"""
