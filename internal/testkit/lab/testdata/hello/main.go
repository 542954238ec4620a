// Hello prints a word that the linker can replace.
package main

import "fmt"

var word = "hello"

func main() { fmt.Println(word) }
