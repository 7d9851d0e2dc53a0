"""This package turns a conversation into a prompt, with the chat template that a checkpoint comes with.

A template is a stranger's program, and a message is text that must not pass for the template's own.

    template.py         finds the template, and gives the token ids of a conversation
    control_tokens.py   keeps the tokens that mark the turns apart from the same characters in a message
    renderer.py         runs a template in another process, with limits on its time and memory
    sandbox.py          is that process
"""
