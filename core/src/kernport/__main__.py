from kernport.cli import main

main()
