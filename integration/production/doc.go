// Package production tests what happens to real connections over time: broken
// paths, dead peers, tight limits and large numbers.
package production
