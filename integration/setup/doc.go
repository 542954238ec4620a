// Package setup tests what can go wrong while a connection is being set up.
package setup
