from rlqual.cli import main

main()
