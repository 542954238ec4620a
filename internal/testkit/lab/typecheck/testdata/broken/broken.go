// Package broken compiles, but its test does not with the tag "broken".
package broken

const size = 1
