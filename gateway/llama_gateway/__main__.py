from llama_gateway.cli import main

main()
