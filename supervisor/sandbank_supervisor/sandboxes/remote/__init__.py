"""Sandboxes that share no files with this machine. Each provider is a module here.

A provider brings the lifecycle (`base.RemoteProvider`) and a `channel.Channel` into each sandbox.
Commands of any length, files of any size and the renewal of a lifetime are built on those.
"""
