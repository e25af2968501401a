use strict;
use warnings;

my %times;
while (<STDIN>) {
    my (undef, $path, undef, $time) = split;
    push @{ $times{$path} }, $time;
}
for my $route (sort keys %times) {
    my @sorted = sort @{ $times{$route} };
    print "$route ", scalar(@sorted), " $sorted[@sorted / 2]\n";
}
