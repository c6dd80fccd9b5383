"""The life of agents and their sub-agents, whatever their work is: `agents` has the kinds."""
