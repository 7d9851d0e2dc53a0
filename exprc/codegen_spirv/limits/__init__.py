"""This package describes what a device allows, and cuts launches that exceed it."""
