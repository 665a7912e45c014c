# A library, a program that uses it, and a test. It needs only a C compiler.
cache: ../../cache

params:
  who: {default: world, help: Whom to greet}

nodes:
  greet:
    cc: {files: src/greet.c, type: shared, headers: src/greet.h}

  hello:
    deps: greet
    cc: src/main.c

  greeting:
    deps: hello
    run: hello ${{ who }} | tee "$out/greeting.txt"
