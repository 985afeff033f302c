"""An MCP server over stdio, with the calculator as its tool. Any other MCP server can take its place."""

from calculator import calculator
from mcp.server import MCPServer

server = MCPServer("calculator", log_level="WARNING")
server.add_tool(calculator)

if __name__ == "__main__":
    server.run()
