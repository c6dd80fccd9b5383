"""A session and the life of its agents. The public names are in `sandbank_supervisor`."""
