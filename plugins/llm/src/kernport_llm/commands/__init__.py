"""The command line for language models."""

from kernport_llm.commands.chat import chat
from kernport_llm.commands.generate import generate

COMMANDS = [generate, chat]
