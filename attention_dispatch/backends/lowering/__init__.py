"""Turns a request into the few kinds of call that outside libraries take."""
