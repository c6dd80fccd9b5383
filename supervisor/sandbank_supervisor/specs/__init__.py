"""The one declaration of every option, for Python callers and for the team file alike.

To add an option, add a field with a docstring to the model that it belongs to:

    agent.CommonOptions     agents and types of sub-agent
    agent.AgentOptions      agents only
    session.SharedOptions   `Session` and the top of the team file
    team.Team               the top of the team file only

The field's type is its validation, and its docstring is its description in the JSON Schema.
Mark it `Inherited()` if sub-agents take it from their parent. A test asks for its row in the docs.
"""
