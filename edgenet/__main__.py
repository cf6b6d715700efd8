from edgenet.cli import main

main()
