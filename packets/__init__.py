"""Packets: frozen samples of prompts, chosen without looking at any reward or model."""

from rlqual.packets.new_packet import freeze
from rlqual.packets.packet import Packet, load_packet, locate_packet
from rlqual.packets.rows import Row, prompt_id

__all__ = ["Packet", "Row", "freeze", "load_packet", "locate_packet", "prompt_id"]
