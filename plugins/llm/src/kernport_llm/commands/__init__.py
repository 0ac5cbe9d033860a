"""The command line for language models."""

from kernport_llm.commands.chat import chat
from kernport_llm.commands.generate import generate
from kernport_llm.commands.inspect import inspect
from kernport_llm.commands.perplexity import perplexity
from kernport_llm.commands.quantize import quantize

COMMANDS = [generate, chat, inspect, quantize, perplexity]
