name: frank_wolfe
