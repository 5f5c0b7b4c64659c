from khop.cli import main

main()
